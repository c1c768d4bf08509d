"""Code that runs inside an engine's interpreter. It imports only the standard library and what the engine has."""

ADAPTERS = {
    "hf": "difftest.engines.hf.adapter:TransformersAdapter",
    "vllm": "difftest.engines.vllm.adapter:VllmAdapter",
    "sglang": "difftest.engines.sglang.adapter:SglangAdapter",
}

PLUGINS = {
    "vllm.platform_plugins": {"difftest_cpu": "difftest.engines.vllm.cpu:platform_plugin"},
    "vllm.general_plugins": {"difftest": "difftest.engines.vllm.plugin:register"},
    "sglang.srt.platforms": {"difftest_cpu": "difftest.engines.sglang.cpu:platform_plugin"},
    "sglang.srt.plugins": {"difftest": "difftest.engines.sglang.plugin:register"},
}
"""Entry points that only difftest's own workers see, so that hooks reach the processes that an engine spawns."""

TRACE_VARIABLE = "DIFFTEST_TRACE"
"""Names the capture's root folder to every process of a started engine."""
