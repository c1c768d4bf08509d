"""Let vLLM's registry tell a model that needs a GPU from one that is broken, and pick the code for other devices."""

import sys
from types import ModuleType
from typing import Any

from vllm.model_executor.models.registry import ModelRegistry

from difftest.cpu.patching import refusing_gpu_code
from difftest.observe.wrapping import wrap

_MODULES = {
    "KimiLinearForCausalLM": "vllm.models.kimi_k3.amd.linear",  # used on XPU: NVIDIA's is built from CUDA kernels
    "HYV4VLForConditionalGeneration": "vllm.models.hy_v4.common.vl_model",  # used on GPUs: others get a stub
}
"""The module to take a class from, where vLLM chooses it by the device."""


class _NoRocm(ModuleType):
    def __getattr__(self, name: str) -> Any:
        if not name.startswith("on_"):
            raise AttributeError(name)
        return lambda: False


def install() -> None:
    for name, module in _MODULES.items():
        if getattr(ModelRegistry.models.get(name), "module_name", None) == module.rsplit(".", 2)[0]:
            ModelRegistry.models[name] = type(ModelRegistry.models[name])(module, name)
    # That code asks ROCm's platform module for the GPU, and importing it needs one.
    sys.modules.setdefault("vllm.platforms.rocm", _NoRocm("vllm.platforms.rocm"))
    wrap(type(ModelRegistry), "_raise_for_unsupported", _import_again)


def _import_again(original: Any, registry: Any, architectures: list[str]) -> Any:
    """Raise the error of a model file that failed to import. vLLM only logs it."""
    for name in registry.models.keys() & architectures:
        refusing_gpu_code(registry.models[name].load_model_cls)()
    return original(registry, architectures)
