"""Make torch and NVML describe a card, and give empty modules for the libraries of GPU kernels."""

import importlib.abc
import importlib.machinery
import re
import sys
import types
from unittest.mock import MagicMock

import torch

CARDS = {
    "hopper": {"name": "NVIDIA H100 80GB HBM3", "major": 9, "total_memory": 80 << 30, "multi_processor_count": 132},
    "blackwell": {"name": "NVIDIA B200", "major": 10, "total_memory": 179 << 30, "multi_processor_count": 148},
}
COUNT = 8
KERNELS = re.compile(
    r"(sgl_kernel|flashinfer\w*|deep_gemm|cutlass|quack|tilelang)(\..*)?|vllm\.(\w+\.)*_\w*C(_stable_libtorch)?"
)


class _Anything(type):
    """A class that has every attribute, so that it can be imported, subclassed and named in a type hint."""

    def __getattr__(cls, name):
        return anything(name)

    def __getitem__(cls, key):
        return cls

    def __call__(cls, *args, **kwargs):
        return cls

    def __index__(cls):  # the size of a kernel's workspace
        return 1

    def __gt__(cls, other):
        return other < 1


def anything(name):
    if name.startswith("_") and name.endswith("_"):
        raise AttributeError(name)
    return _Anything(name, (), {})


class _EmptyKernels(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def find_spec(self, name, path, target=None):
        return importlib.machinery.ModuleSpec(name, self, is_package=True) if KERNELS.fullmatch(name) else None

    def exec_module(self, module):
        module.__getattr__ = anything


class OnCpu(torch.overrides.TorchFunctionMode):
    """A mode in which a tensor that is asked for on the card is made on the CPU."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        if str(kwargs.get("device")).startswith(("cuda", "0")):
            kwargs["device"] = "cpu"
        kwargs.pop("pin_memory", None)
        if func is torch.Tensor.to:
            args = ["cpu" if isinstance(a, str | torch.device) and str(a).startswith("cuda") else a for a in args]
        return func(*args, **kwargs)


def install(card, nvml):
    """Install the card. `nvml` is the name of the engine's NVML module."""
    facts = types.SimpleNamespace(**CARDS[card], minor=0, is_integrated=False, uuid="GPU-0", L2_cache_size=50 << 20)
    facts.shared_memory_per_block_optin = facts.shared_memory_per_multiprocessor = 227 << 10
    capability, memory = (facts.major, 0), facts.total_memory
    _answer(
        torch.cuda,
        is_available=True,
        device_count=COUNT,
        _device_count_nvml=COUNT,
        current_device=0,
        get_device_name=facts.name,
        get_device_capability=capability,
        get_device_properties=facts,
        mem_get_info=(memory, memory),
        is_bf16_supported=True,
        is_current_stream_capturing=False,
        current_stream=MagicMock(),
        set_device=None,
        set_stream=None,
    )
    for name in ("Stream", "Event"):
        setattr(torch.cuda, name, type(name, (MagicMock,), {}))
    _answer(torch.accelerator, device_count=COUNT, current_device_index=0)
    sys.meta_path.insert(0, _EmptyKernels())
    _answer(
        importlib.import_module(nvml),
        nvmlInit=None,
        nvmlShutdown=None,
        nvmlDeviceGetCount=COUNT,
        nvmlDeviceGetHandleByIndex=0,
        nvmlDeviceGetName=facts.name,
        nvmlDeviceGetCudaComputeCapability=capability,
        nvmlDeviceGetMemoryInfo=types.SimpleNamespace(total=memory, free=memory, used=0),
    )


def _answer(module, **answers):
    for name, answer in answers.items():
        setattr(module, name, lambda *args, answer=answer, **kwargs: answer)
