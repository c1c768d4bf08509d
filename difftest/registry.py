"""Facts about each engine that need no import of it: how to install it, start it and read its arguments."""

from dataclasses import dataclass
from functools import cache
from importlib.metadata import entry_points

DEFAULT_ENGINES = ("vllm", "sglang")
TRACE_VARIABLE = "DIFFTEST_TRACE"
"""The environment variable that gives the capture's root folder to every process of an engine."""
WATCH_VARIABLE = "DIFFTEST_WATCH"
"""Set for a worker under `--watch`. It names the file in which the worker lists what it has imported."""
SERVER_VARIABLE = "DIFFTEST_SERVER"
"""Set for a worker that is started for a `command`, so that it imports the engine's server too."""
KEY_VARIABLE = "DIFFTEST_API_KEY"
"""The API key of a `url`."""
REFERENCE_JOBS = "difftest.reference.jobs"

PLUGINS = {
    "vllm.platform_plugins": {"difftest_cpu": "difftest.engines.vllm.cpu:platform_plugin"},
    "vllm.general_plugins": {"difftest": "difftest.engines.vllm.plugin:register"},
    "sglang.srt.platforms": {"difftest_cpu": "difftest.engines.sglang.cpu:platform_plugin"},
    "sglang.srt.plugins": {"difftest": "difftest.engines.sglang.plugin:register"},
}
"""Entry points that install the hooks in the processes that an engine spawns. Only difftest's workers see them."""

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
class EngineSpec:
    """How to install and start one engine."""

    distribution: str
    adapter: str = ""
    """The adapter, as ``module:class``."""
    default_version: str | None = None
    companions: tuple[str, ...] = ()
    """Packages to install beside the engine, which does not require them itself."""
    gpu_only: tuple[str, ...] = ()
    """Dependencies that are not installed on a machine without a GPU."""
    gigabytes: tuple[int, int] | None = None
    """The size of the engine's environment, without a GPU and with one."""
    preloads: tuple[str, ...] = ()
    """Modules that the engine's worker imports before it forks."""
    varied_arguments: tuple[tuple[str, object], ...] = ()
    """The arguments that `difftest hunt` tries, one at a time. Each selects other code for the same model."""
    image_arguments: tuple[tuple[str, object], ...] = ()
    """The arguments without which the engine ignores the images of some models."""
    tower_arguments: tuple[tuple[str, object], ...] = ()
    """The arguments with which the engine also builds the towers that no input needs."""


# SmolVLM's processor imports num2words, but no engine depends on it.
ENGINES = {
    "vllm": EngineSpec(
        "vllm",
        "difftest.engines.vllm.adapter:VllmAdapter",
        "0.35.0",
        ("num2words",),
        _VLLM_KERNELS,
        (8, 11),
        varied_arguments=(("attention_backend", "TRITON_ATTN"), ("disable_hybrid_kv_cache_manager", True)),
        tower_arguments=(("limit_mm_per_prompt", {"image": 1, "audio": 1, "video": 0}),),
    ),
    "sglang": EngineSpec(
        "sglang",
        "difftest.engines.sglang.adapter:SglangAdapter",
        "1.0.1",
        ("num2words",),
        _SGLANG_KERNELS,
        (8, 12),
        varied_arguments=(("attention_backend", "triton"), ("disable_hybrid_swa_memory", True), ("page_size", 16)),
        image_arguments=(("enable_multimodal", True),),
    ),
    "hf": EngineSpec(
        "transformers",
        "difftest.engines.hf.adapter:TransformersAdapter",
        companions=("accelerate", "greenlet", "num2words", "numpy", "pillow", "safetensors", "torch", "torchvision"),
        gigabytes=(7, 7),
        preloads=(REFERENCE_JOBS, "difftest.checkpoint.check.sequence", "difftest.checkpoint.tiny.from_model_type"),
    ),
}

ARGUMENTS = {
    "context_length": ("max_model_len", "context_length"),
    "tensor": ("tensor_parallel_size", "tp_size"),
    "pipeline": ("pipeline_parallel_size", "pp_size"),
    "data": ("data_parallel_size", "dp_size"),
    "expert": ("ep_size",),
    "attention_data": ("attn_dp_size",),
    "adapters": ("lora_modules", "lora_paths"),
}
"""The engine arguments that the driver reads, as vLLM and as SGLang spell them. Other engines may use either."""


EXPERTS_SPAN_REPLICAS = ("vllm",)
"""The engines that split experts over the ranks of all data-parallel replicas. The others split them within each."""


def spec(engine: str) -> EngineSpec:
    """Return a built-in or registered engine's spec. An unknown name gets a spec without an adapter."""
    return ENGINES.get(engine) or _registered().get(engine) or EngineSpec(engine)


def known_engines() -> dict[str, str]:
    """Return each engine's name, keyed by its spellings in lower case."""
    return {name.lower(): name for name in (*_registered(), *ENGINES)} | {"transformers": "hf"}


@cache
def _registered() -> dict[str, EngineSpec]:
    """Return the engines that other packages add through an entry point."""
    return {entry.name: EngineSpec(entry.name, entry.value) for entry in entry_points(group="difftest.engines")}
