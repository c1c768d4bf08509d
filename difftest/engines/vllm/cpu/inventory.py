"""List the substitutes that a built vLLM model uses."""

from collections.abc import Iterator
from typing import Any

from vllm.model_executor.layers.quantization.auto_awq import AutoAWQLinearMethod
from vllm.model_executor.layers.sparse_attn_indexer import SparseAttnIndexer

from difftest.cpu import all_modules
from difftest.cpu.kernels import sparse
from difftest.cpu.kernels.quantised import EXPERTS_NAME, FP4_NAME, FP8_NAME, INT8_NAME, INTEGER_NAME
from difftest.engines.vllm.cpu import lora, operators, quantised, quantised_moe, sampler
from difftest.engines.vllm.cpu.attention import PagedAttention
from difftest.engines.vllm.cpu.mla import LatentAttention
from difftest.engines.vllm.cpu.moe import ExpertMatmuls

_NAMES = {
    PagedAttention: "paged attention",
    LatentAttention: "latent attention",
    SparseAttnIndexer: sparse.NAME,
    ExpertMatmuls: "expert matmuls",
    lora.LoraMatmuls: lora.NAME,
    **dict.fromkeys((quantised.IntegerMatmul, AutoAWQLinearMethod), INTEGER_NAME),
    **dict.fromkeys((quantised.Fp8Matmul, quantised.Fp8BlockMatmul, quantised.Fp8WeightMatmul), FP8_NAME),
    quantised.Int8Matmul: INT8_NAME,
    **dict.fromkeys((quantised.Mxfp4Matmul, quantised.Nvfp4Matmul, quantised.Nvfp4WeightMatmul), FP4_NAME),
}


def substitutes(model: Any) -> list[str]:
    found = {type(part) for module in all_modules(model) for part in _parts(module)}
    widened = any(getattr(module, "org_vocab_size", 0) >= sampler.WIDENS_FROM for module in model.modules())
    names = _NAMES | dict.fromkeys(quantised_moe.SUBSTITUTED, EXPERTS_NAME)
    names |= {kind: operators.BLOCK_CHOICE for kind in found if kind.__name__.endswith("QSAAttention")}
    return [*dict.fromkeys(name for kind, name in names.items() if kind in found)] + [sampler.NAME] * widened


def _parts(module: Any) -> Iterator[Any]:
    yield module
    yield getattr(module, "impl", None)
    yield getattr(module, "punica_wrapper", None)
    for owner in (getattr(module, "quant_method", None), getattr(module, "scheme", None)):
        yield owner
        yield from getattr(owner, "__dict__", {}).values()  # each class stores its kernel under a different name
