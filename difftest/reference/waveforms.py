"""Compare the samples that an engine decoded with the reference's, and compute the reference's features from them.

Two correct resamplers differ near the Nyquist frequency, and a log-mel spectrum magnifies that in quiet bands. So the
samples are compared only where all of them agree, and the features are compared given the same samples.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch

from difftest.engines.hf import audio
from difftest.observe.waveforms import KEY, listening
from difftest.trace.plan import PlannedInput
from difftest.trace.replay import Waveform

PASSBAND = 0.7
"""The share of the lower Nyquist frequency that is compared. torchaudio's default filter falls off above it."""
_TAIL = 0.004
"""The seconds at a resampled clip's end that are not compared: a resampler may keep its filter's last samples."""
_SILENCE = 1e-4

Encode = Callable[[], dict[str, Any]]


def follow(
    planned: PlannedInput, engine: Mapping[str, torch.Tensor], processor: Any, encode: Encode
) -> tuple[Waveform, Encode]:
    """Measure the engine's clips, and return a version of `encode` that gives the feature extractor those clips."""
    extractor, headers = audio.extractor_of(processor), [*map(audio.header, planned.audio)]
    rate, lowest = extractor.sampling_rate, min(header.rate for header in headers)
    found = Waveform(
        input=planned.name,
        rate=rate,
        resampled_from=sorted({header.rate for header in headers} - {rate}),
        channels=max(header.channels for header in headers),
        lossy=any(header.lossy for header in headers),
    )
    ours: list[np.ndarray] = []
    with listening(ours.append):
        own = encode()
    theirs = [engine[f"{KEY}{number}"].numpy() for number in range(sum(name.startswith(KEY) for name in engine))]
    if not ours or len(theirs) != len(ours):
        return found, encode
    band = PASSBAND * min(1, lowest / rate) if found.resampled_from else 1
    window = getattr(extractor, "n_samples", None)
    measured = []
    for their, our in zip(theirs, ours, strict=True):
        our = our[:window] if len(their) == window else our  # an engine may cut a long clip before the extractor does
        # FFmpeg mixes two channels at equal power, and transformers uses it wherever torchcodec is installed.
        gains = (1, math.sqrt(2)) if found.channels == 2 else (1,)
        tail = round(_TAIL * rate) if found.resampled_from else 0
        error, gain = min((distance(their / gain, our, band, tail, found.lossy), gain) for gain in gains)
        measured.append((error, gain != 1, len(their), len(our)))
    found.error, found.equal_power, found.engine_samples, found.reference_samples = max(measured)

    def with_theirs() -> dict[str, Any]:
        left = iter(theirs)
        with listening(lambda clip: next(left)):
            encoded = encode()
        # With other placeholders, the features would not fit the planned ids.
        return encoded if torch.equal(encoded["input_ids"], own["input_ids"]) else encode()

    return found, with_theirs


def distance(engine: np.ndarray, reference: np.ndarray, band: float, tail: int = 0, lossy: bool = False) -> float:
    """Return the relative L2 distance of two clips, below the share `band` of the Nyquist frequency.

    The shorter clip is padded with silence, and `tail` samples on each side of the reference's end are left out. Lossy
    clips are compared by the magnitudes of their spectra, since decoders trim a codec's delay differently.
    """
    length, end = max(len(engine), len(reference)), len(reference)
    clips = np.stack([np.pad(clip.astype(np.float64), (0, length - len(clip))) for clip in (engine, reference)])
    clips[:, end - tail : end + tail] *= lossy
    theirs, ours = np.abs(np.fft.rfft(clips)) if lossy else np.fft.rfft(clips)
    size = max(float(np.linalg.norm(ours)), _SILENCE * length)
    error = float(np.linalg.norm((theirs - ours)[: math.ceil(band * len(ours))])) / size
    return error if math.isfinite(error) else math.inf
