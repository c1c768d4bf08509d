"""Decode an audio file as transformers does without FFmpeg: libsndfile, the mean of the channels, then soxr."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from difftest.errors import MissingExtra

SHORTEST, LONGEST = 0.1, 600
"""The limits of a clip, in seconds. A shorter one may become no token, and vLLM decodes no longer one."""


@dataclass(frozen=True)
class Header:
    rate: int
    channels: int
    seconds: float
    lossy: bool


def extractor_of(processor: Any) -> Any:
    """Return the part of a processor that computes audio features, or None."""
    parts = (getattr(processor, name, None) for name in ("feature_extractor", "audio_processor"))
    return next((part for part in parts if getattr(part, "sampling_rate", None)), None)


def header(path: str) -> Header:
    """Read a file's header. Raise `ValueError` if it is not audio that can be tested."""
    soundfile, _ = _libraries()
    try:
        info = soundfile.info(path)
    except soundfile.LibsndfileError as error:
        raise ValueError(f"{error.error_string} Save it as WAV, FLAC, MP3 or Ogg") from error
    if not SHORTEST <= info.duration <= LONGEST:
        raise ValueError(f"it lasts {info.duration:.4g} s, and a clip must last from {SHORTEST} to {LONGEST} s")
    return Header(
        info.samplerate, info.channels, info.duration, not info.subtype.startswith(("PCM", "FLOAT", "DOUBLE"))
    )


def read(path: str, rate: int) -> np.ndarray:
    """Return a file's samples as mono float32 at `rate`."""
    (soundfile, soxr), own = _libraries(), header(path).rate
    try:
        samples = soundfile.read(path, dtype="float32", always_2d=True)[0].mean(1)
    except soundfile.LibsndfileError as error:
        raise ValueError(f"{error.error_string} It may be cut short") from error
    if not np.isfinite(samples).all():
        raise ValueError("some of its samples are NaN or infinite")
    if own == rate:
        return samples
    length = math.ceil(len(samples) * rate / own)
    return np.pad(soxr.resample(samples, own, rate), (0, 1))[:length]


def _libraries() -> tuple[Any, Any]:
    try:
        import soundfile
        import soxr
    except ImportError as error:
        need = 'Audio inputs need soundfile and soxr, unless "modalities" leaves audio out.'
        raise MissingExtra.of(need, "soundfile>=0.13", "soxr>=0.5") from error
    return soundfile, soxr
