"""The options and variables of a launch line that difftest does not pass on, each with its reason."""

import re
from typing import Any

LOOPBACK = "the server runs on loopback, and reaches no other service"
OWN_KEY = "the server gets a key of its own"
LOGGED = "the output goes to logs/"
_MEMORY = "the cache is sized for the case's inputs"
_ONE_FRONTEND = "the server has one Python frontend"
_FILES = "difftest fetches the checkpoint, and only reads it"
_UNATTENDED = "the server must start and answer by itself"
_NO_GPU = "there is no GPU"

_OPTIONS = {
    LOOPBACK: (
        r"(\w+_)?(host|ports?|addr|address|ip|endpoints?|urls)|uds|ssl_\w+|enable_ssl_refresh|(fastapi_)?root_path"
        r"|nnodes|node_rank|headless|use_ray|data_parallel_(backend|rank|start_rank|size_local|\w+_lb)"
        r"|(kv|ec|weight)_(transfer|events)_config|otlp_\w+|enable_trace|collect_detailed_traces|tool_server"
        r"|remote_instance_\w+|modelexpress_config|weight_cache_\w+|hicache_storage_\w+|enable_mm_global_cache"
        r"|\w*(lmcache|flexkv|external_linker|elastic|fault_tolerance|sidecar)\w*|kv_offloading_backend|ep_join_\w+"
    ),
    OWN_KEY: r"(admin_)?api_key",
    _ONE_FRONTEND: r"api_server_count|tokenizer_worker_num|enable_http2|enable_http_worker_reuseport|grpc\w*",
    _MEMORY: r"gpu_memory_utilization|kv_cache_memory_bytes|mem_fraction_static",
    _FILES: r"download_dir|delete_ckpt_after_loading",
    _UNATTENDED: r"checkpoint_engine_wait_weights_before_ready|debug_tensor_dump_input_file|skip_tokenizer_init"
    r"|tokens_only",
}
_VALUES = {
    "distributed_executor_backend": ("ray", "external_launcher"),
    "load_format": ("remote", "remote_instance", "modelexpress"),
}
_GPU_OPTION = re.compile(r"device|device_ids|base_gpu_id|gpu_id_step|numa_\w+")
_GPU_BACKEND = re.compile(r"flash|^fa\d|cutlass|cute|cudnn|trtllm|deep_?(gemm|ep)|marlin|aiter|xformers", re.IGNORECASE)
_GRAPHS = re.compile(r"compilation_config|optimization_level|\w*(cuda_?graph|torch_compile)\w*")
_VARIABLES = {
    OWN_KEY: r"(VLLM|SGLANG|EXA)_API_KEY",
    _ONE_FRONTEND: r"\w+_(RUST|GRPC)\w*",
    LOOPBACK: r"(\w+_)?(HOST|HOSTNAME|IPS?|PORT|ADDR|ADDRESS|IFNAME)|\w*(USAGE_STATS|DO_NOT_TRACK|TELEMETRY)\w*"
    r"|OTEL_\w+|SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE",
}


def option(name: str, value: Any = None, *, cpu_route: bool = False) -> str | None:
    """Return why an option is not passed on, or None if it is."""
    if value in _VALUES.get(name, ()):
        return LOOPBACK
    gpu_backend = name.endswith(("_backend", "attention_config")) and _GPU_BACKEND.search(str(value))
    if cpu_route and (gpu_backend or _GPU_OPTION.fullmatch(name) or needs_graphs(name, value)):
        return _NO_GPU
    return next((reason for reason, names in _OPTIONS.items() if re.fullmatch(names, name)), None)


def needs_graphs(name: str, value: Any) -> bool:
    """Return whether an option asks for CUDA graphs or compilation, in which hooks do not run."""
    return not value if name == "enforce_eager" else bool(_GRAPHS.fullmatch(name)) and not name.startswith("disable_")


def variable(name: str) -> str | None:
    """Return why a variable is not passed on, or None if it is."""
    return next((reason for reason, names in _VARIABLES.items() if re.fullmatch(names, name)), None)
