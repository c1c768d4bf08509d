"""What difftest knows about installing each engine."""

import re
from dataclasses import dataclass
from importlib import metadata, resources

from packaging.version import Version

# Kernels that only a GPU can run. The engines import and run without them, and some have no wheel for other machines.
_SHARED_KERNELS = (
    "flashinfer-cubin",
    "flashinfer-python",
    "humming-kernels",
    "nvidia-cutlass-dsl",
    "quack-kernels",
    "tilelang",
)
_VLLM_KERNELS = (*_SHARED_KERNELS, "nvidia-cudnn-frontend", "pynvvideocodec", "tokenspeed-mla")
_SGLANG_KERNELS = (
    *_SHARED_KERNELS,
    "nvidia-mathdx",
    "nvshmem4py-cu13",
    "sgl-deep-ep",
    "sgl-deep-gemm",
    "sgl-deepseek-recipe",
    "sgl-fa3",
    "sgl-flash-mla",
    "sgl-kernel",
    "sglang-kernel",
    "tml-renderers",
    "torch-memory-saver",
)


@dataclass(frozen=True)
class Entry:
    distribution: str
    default_version: str | None = None
    companions: tuple[str, ...] = ()  # needed beside the engine, which does not itself require them
    gpu_only: tuple[str, ...] = ()
    cpu_gigabytes: int | None = None
    gpu_gigabytes: int | None = None


# SmolVLM's processor imports num2words, and no engine asks for it.
ENGINES = {
    "hf": Entry(
        "transformers",
        companions=("accelerate", "num2words", "numpy", "pillow", "safetensors", "torch", "torchvision"),
        cpu_gigabytes=7,
        gpu_gigabytes=7,
    ),
    "vllm": Entry("vllm", "0.35.0", ("num2words",), _VLLM_KERNELS, cpu_gigabytes=8, gpu_gigabytes=11),
    "sglang": Entry("sglang", "1.0.1", ("num2words",), _SGLANG_KERNELS, cpu_gigabytes=8, gpu_gigabytes=12),
}


def entry(engine: str) -> Entry:
    return ENGINES.get(engine, Entry(engine))


def variable(engine: str) -> str:
    return f"DIFFTEST_{re.sub(r'[^A-Z0-9]', '_', engine.upper())}_PYTHON"


def default_version(engine: str) -> str | None:
    return _running_version("transformers") if engine == "hf" else entry(engine).default_version


def pins(engine: str, *, gpu: bool) -> tuple[str, ...]:
    """Versions known to work, as requirement lines."""
    if engine == "hf":
        # With the running interpreter's torch, uv links files that it already has.
        running = {name: _running_version(name) for name in ("torch", "torchvision")}
        return tuple(f"{name}=={version}" for name, version in running.items() if version)
    if gpu or engine not in ENGINES:
        return ()
    lines = resources.files(__package__).joinpath("pins", f"{engine}.txt").read_text().splitlines()
    return tuple(line for line in lines if line and not line.startswith("#"))


def _running_version(distribution: str) -> str | None:
    try:
        return Version(metadata.version(distribution)).public
    except metadata.PackageNotFoundError:
        return None
