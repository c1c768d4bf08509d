"""Observe SGLang's video decoder."""

from __future__ import annotations

import importlib.util
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from difftest.engines.frames import FrameWatch
from difftest.engines.workarounds import report
from difftest.findings import Stage
from difftest.observe.wrapping import private_api, wrapped


def choose_decoder() -> None:
    """Make SGLang use its second decoder, decord, if the first cannot load FFmpeg. SGLang only tries to import it."""
    with suppress(ImportError, AttributeError):
        from sglang.srt.utils import video_decoder

        if video_decoder._BACKEND == "torchcodec" and not _has_ffmpeg() and importlib.util.find_spec("decord"):
            video_decoder._BACKEND = "decord"
        if video_decoder._BACKEND != "torchcodec":
            report("SGLang's usual video decoder, torchcodec, needs FFmpeg, so decord ran instead.", Stage.PROCESSOR)


def _has_ffmpeg() -> bool:
    from torchcodec._core import get_ffmpeg_library_versions

    try:
        return bool(get_ffmpeg_library_versions())
    except RuntimeError:
        return False


@contextmanager
def watching(watch: FrameWatch) -> Iterator[None]:
    def read(original: Any, decoder: Any, indices: Any) -> Any:
        frames = original(decoder, indices)
        with private_api("a video's frames", "sglang"):
            watch.decoded(decoder.source_bytes, len(decoder), decoder.avg_fps, indices)
        return frames

    with private_api("a video's frames", "sglang"):  # no reply says which frames were taken
        from sglang.srt.utils import video_decoder

        decoder = video_decoder.VideoDecoderWrapper
        _ = decoder.get_frames_at, decoder.get_frames_as_tensor
    with wrapped(decoder, "get_frames_at", read), wrapped(decoder, "get_frames_as_tensor", read):
        yield
