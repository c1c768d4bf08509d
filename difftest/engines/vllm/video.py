"""Observe vLLM's video decoder."""

from __future__ import annotations

from contextlib import AbstractContextManager
from typing import Any

from difftest.engines.frames import FrameWatch
from difftest.observe.wrapping import private_api, wrapped


def watching(watch: FrameWatch) -> AbstractContextManager[None]:
    def load(original: Any, io: Any, data: bytes) -> Any:
        result = original(io, data)
        with private_api("a video's frames", "vllm"):
            _, metadata = getattr(result, "media", result)
            watch.decoded(data, metadata["total_num_frames"], metadata["fps"], metadata["frames_indices"])
        return result

    with private_api("a video's frames", "vllm"):  # a chat's decoded media are not returned
        from vllm.multimodal.media import VideoMediaIO

        _ = VideoMediaIO.load_bytes
    return wrapped(VideoMediaIO, "load_bytes", load)
