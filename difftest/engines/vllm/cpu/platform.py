"""An out-of-tree platform: vLLM takes its GPU code paths, since its `is_cpu()` ones call kernels this wheel lacks."""

from typing import Any, get_args

import psutil
import torch
from vllm.platforms.interface import Platform, PlatformEnum

from difftest.cpu.kernels import quantised
from difftest.errors import CouldNotTest

_QUANTISATIONS = (
    *("fp8", "fp8_per_tensor", "fp8_per_block", "fp8_per_channel", "compressed-tensors", "modelopt", "modelopt_fp4"),
    *("gptq", "auto_gptq", "gptq_marlin", "awq", "auto_awq", "awq_marlin", "mxfp4", "gpt_oss_mxfp4"),
)
_PLAIN_CACHES = (None, "auto", "float16", "bfloat16")


class CpuRoutePlatform(Platform):
    _enum = PlatformEnum.OOT
    device_name = "cpu"
    device_type = "cpu"
    dispatch_key = "CPU"
    dist_backend = "gloo"

    @classmethod
    def check_and_update_config(cls, vllm_config: Any) -> None:
        parallel = vllm_config.parallel_config
        if parallel.worker_cls == "auto":
            parallel.worker_cls = f"{__package__}.worker.CpuRouteWorker"
        parallel.disable_custom_all_reduce = True
        # Without asynchronous scheduling, vLLM's pipeline schedules drafts before the token that they follow.
        if parallel.pipeline_parallel_size == 1 or vllm_config.speculative_config is None:
            vllm_config.scheduler_config.async_scheduling = False

    @classmethod
    def verify_quantization(cls, quant: str) -> None:
        from vllm.model_executor.layers.quantization import QuantizationMethods

        # A plugin's method has a matmul that may work on a CPU.
        if quant in get_args(QuantizationMethods) and quant not in _QUANTISATIONS:
            raise quantised.refusal(f'the quantisation method "{quant}"')

    @classmethod
    def get_attn_backend_cls(cls, selected_backend: Any, attn_selector_config: Any, num_heads: Any = None) -> str:
        name = selected_backend and selected_backend.name
        if attn_selector_config.use_mla and attn_selector_config.kv_cache_dtype not in _PLAIN_CACHES:
            raise CouldNotTest("difftest's CPU attention has no quantised latent cache for vLLM. Run this on a GPU.")
        if name in (None, "CUSTOM"):
            return f"{__package__}." + ("mla.MlaBackend" if attn_selector_config.use_mla else "attention.PagedBackend")
        if name == "TRITON_ATTN" and not attn_selector_config.use_mla:
            return selected_backend.get_path()
        raise CouldNotTest(
            f"vLLM's attention backend {name} cannot run this model on a CPU. "
            "Leave attention_backend out, or run on a GPU."
        )

    @classmethod
    def get_mla_prefill_backend_cls(cls, mla_selector_config: Any) -> type:
        from difftest.engines.vllm.cpu.mla import LatentPrefill

        return LatentPrefill

    @classmethod
    def get_punica_wrapper(cls) -> str:
        return f"{__package__}.lora.LoraMatmuls"

    @classmethod
    def get_device_communicator_cls(cls) -> str:
        return f"{__package__}.parallel.Communicator"

    @classmethod
    def get_device_name(cls, device_id: int = 0) -> str:
        return "cpu"

    @classmethod
    def get_device_total_memory(cls, device_id: int = 0) -> int:
        return psutil.virtual_memory().total

    @classmethod
    def get_current_memory_usage(cls, device: Any = None) -> int:
        return psutil.Process().memory_info().rss

    @classmethod
    def num_compute_units(cls, device_id: int = 0) -> int:
        return 1

    def is_sleep_mode_available(self) -> bool:
        return True

    @classmethod
    def is_pin_memory_available(cls) -> bool:
        return False

    @classmethod
    def support_hybrid_kv_cache(cls) -> bool:
        return True

    @classmethod
    def current_stream(cls) -> Any:
        return torch.cuda.current_stream()  # vLLM's placeholder

    @classmethod
    def import_kernels(cls) -> None:
        """Import nothing: the wheel's compiled kernels are all for CUDA."""

    @classmethod
    def set_device(cls, device: Any) -> None:
        """Do nothing: there is only one device."""

    @classmethod
    def manual_seed_all(cls, seed: int) -> None:
        """Do nothing: vLLM has already seeded the CPU's generator."""

    @classmethod
    def check_runner_kv_caches_multi_layer(cls) -> None:
        """Allow several attention modules in one layer, as the GPU runner that this platform uses does."""
