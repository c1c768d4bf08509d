"""End SGLang's start once it has resolved and checked its arguments, which choose the attention backend."""

import os

from card import Resolved, device


def install(card):
    device.install(card, "pynvml")
    from sglang.srt.entrypoints import engine
    from sglang.srt.platforms import current_platform

    assert current_platform.is_cuda()
    engine._set_envs_and_config = lambda settings: None  # it checks the versions of the kernel libraries
    engine.publish = _stop


def _stop(settings, **more):
    from sglang.srt.multimodal import media_io

    found = settings.resolved_dict()
    found["backends"] = sorted(
        {found[f"{phase}_attention_backend"] or found["attention_backend"] for phase in ("prefill", "decode")}
    )
    found["graphs"] = any(found["cuda_graph_config"][phase]["backend"] != "disabled" for phase in ("prefill", "decode"))
    found["decodes_jpeg_on_gpu"] = media_io.is_jpeg_with_cuda(b"\xff\xd8\xff\xd9")
    raise Resolved(found | {"env": dict(os.environ)})
