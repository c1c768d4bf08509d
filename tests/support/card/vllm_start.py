"""End vLLM's start once it has built the model, without weights. Its layers choose the attention backend."""

import os
import tempfile

import torch

from card import Resolved, device


def install(card):
    device.install(card, "vllm.third_party.pynvml")
    torch.ops._C = device.anything("kernels")  # layers look their kernels up as they are built
    register = torch.library.register_fake
    torch.library.register_fake = lambda op, *args, **kwargs: (
        device.anything("ignored") if str(op).startswith("_C::") else register(op, *args, **kwargs)
    )
    from vllm.model_executor.models import registry
    from vllm.platforms import current_platform
    from vllm.v1.engine.llm_engine import LLMEngine

    assert current_platform.is_cuda()
    registry._run_in_subprocess = lambda function: function()  # a new process would not have the card
    LLMEngine.__init__ = _stop


def _stop(engine, vllm_config, **more):
    config, compilation = vllm_config, vllm_config.compilation_config
    found = {"graphs": bool(compilation.mode) or compilation.cudagraph_mode.name != "NONE", "env": dict(os.environ)}
    # A compiled model changes its classes for the life of the process, and more ranks would need more processes.
    if not found["graphs"] and config.parallel_config.world_size_across_dp == 1:
        found |= _built(config)
    found["dtype"] = str(config.model_config.dtype).removeprefix("torch.")
    raise Resolved(found | {"page_size": config.cache_config.block_size} | vars(config.scheduler_config))


def _built(config):
    from vllm.config import set_current_vllm_config
    from vllm.distributed import parallel_state
    from vllm.model_executor.model_loader.utils import initialize_model
    from vllm.platforms import current_platform
    from vllm.utils.torch_utils import set_default_torch_dtype

    with set_current_vllm_config(config):
        if not torch.distributed.is_initialized():
            parallel_state.init_distributed_environment(1, 0, f"file://{tempfile.mkdtemp()}/store", 0, "gloo")
        if config.model_config.is_moe and parallel_state._EP is None:  # only such a model gets a group for experts
            parallel_state.destroy_model_parallel()
        parallel_state.ensure_model_parallel_initialized(1, 1)
        with set_default_torch_dtype(config.model_config.dtype), device.OnCpu():
            model = initialize_model(config)
        current_platform.update_block_size_for_backend(config)
    layers = config.compilation_config.static_forward_context.values()
    return {
        "backends": sorted({one.get_attn_backend().get_name() for one in layers if hasattr(one, "get_attn_backend")}),
        "model_file": type(model).__module__,
        "methods": {
            name: [m for m in dir(type(part)) if m.startswith("forward")] for name, part in model.named_modules()
        },
    }
