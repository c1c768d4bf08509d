"""List the substitutes that a built vLLM model uses."""

from collections.abc import Iterator
from typing import Any

from difftest.cpu import all_modules
from difftest.cpu.kernels.quantised import FP8_NAME, INTEGER_NAME
from difftest.engines.vllm.cpu import lora, sampler
from difftest.engines.vllm.cpu.attention import PagedAttention
from difftest.engines.vllm.cpu.mla import LatentAttention
from difftest.engines.vllm.cpu.moe import ExpertMatmuls
from difftest.engines.vllm.cpu.quantised import Fp8Matmul, IntegerMatmul

_NAMES = {
    PagedAttention: "paged attention",
    LatentAttention: "latent attention",
    ExpertMatmuls: "expert matmuls",
    lora.LoraMatmuls: lora.NAME,
    IntegerMatmul: INTEGER_NAME,
    Fp8Matmul: FP8_NAME,
}


def substitutes(model: Any) -> list[str]:
    found = {type(part) for module in all_modules(model) for part in _parts(module)}
    widened = any(getattr(module, "org_vocab_size", 0) >= sampler.WIDENS_FROM for module in model.modules())
    return [name for kind, name in _NAMES.items() if kind in found] + [sampler.NAME] * widened


def _parts(module: Any) -> Iterator[Any]:
    yield getattr(module, "impl", None)
    yield getattr(module, "punica_wrapper", None)
    for owner in (getattr(module, "quant_method", None), getattr(module, "scheme", None)):
        yield owner
        yield from getattr(owner, "__dict__", {}).values()  # each class stores its kernel under a different name
