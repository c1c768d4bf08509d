"""Audio in the reference pass."""

from __future__ import annotations

import wave
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from difftest.checkpoint.task import task_in
from difftest.engines.hf.audio import extractor_of, header
from difftest.findings import Gap, Stage
from difftest.reference.media.base import Modality
from difftest.reference.model import ReferenceModel
from difftest.trace.media import AUDIO
from difftest.trace.plan import PlannedInput

ODD_RATE = 33_075
"""No whole multiple of any model's rate. It is 25 x 1,323, since torchaudio needs gigabytes for a coprime rate."""
_USUAL_WINDOW = 30


class Audio(Modality):
    kind = AUDIO
    unsent = "No input has audio, so the audio tower did not run."

    def in_config(self, config: dict[str, Any]) -> bool:
        sections = {key: value for key, value in config.items() if isinstance(value, dict)}
        has_token = any(key.startswith("audio_token") for key in config)
        towers = (key for key in sections if "audio" in key or (has_token and "encoder" in key))
        return any(towers) or task_in(config) == "transcribe" or self._in_thinker(sections)

    def _in_thinker(self, sections: dict[str, Any]) -> bool:
        return "thinker_config" in sections and self.in_config(sections["thinker_config"])

    def in_processor(self, processor: Any) -> bool:
        return extractor_of(processor) is not None

    def defaults(self, folder: Path, processor: Any) -> list[PlannedInput]:
        """Return a clip at the model's own rate and one that must be resampled. Both leave padding in its window."""
        extractor = extractor_of(processor)
        window = window_of(extractor)
        plain = write_clip(folder / "audio.wav", min(1.37, 0.43 * window), extractor.sampling_rate)
        resampled = write_clip(folder / "audio-resampled.wav", min(2.11, 0.67 * window), ODD_RATE, channels=2)
        return [
            PlannedInput(name="audio", prompt="What is said?", audio=[plain]),
            PlannedInput(name="audio-resampled", prompt="Describe the sound.", audio=[resampled]),
        ]


def unheard(inputs: list[PlannedInput], reference: ReferenceModel) -> Iterator[Gap]:
    """Yield a gap for each input whose audio the reference's processor cuts to the encoder's window."""
    for planned in (planned for planned in inputs if planned.audio):
        extractor = extractor_of(reference.frontend.processor)
        window, seconds = window_of(extractor), max(header(path).seconds for path in planned.audio)
        features = reference.processor_outputs(planned).get("input_features") if seconds > window else None
        frames = getattr(extractor, "nb_max_frames", None)
        if features is not None and (len(features), features.shape[-1]) == (len(planned.audio), frames):
            reason = f'Input "{planned.name}" lasts {seconds:.4g} s, and the model hears only the first {window:g} s.'
            yield Gap(stage=Stage.PROCESSOR, reason=reason)


def window_of(extractor: Any) -> float:
    """Return the seconds of audio that the encoder takes at once."""
    return float(getattr(extractor, "chunk_length", None) or _USUAL_WINDOW)


def write_clip(path: Path, seconds: float, rate: int, channels: int = 1) -> str:
    """Write a 16-bit WAV file that exposes preprocessing faults, and return its path.

    Each channel has its own gliding tone with overtones, in bursts like syllables, so no two frames are alike. The
    noise fills every mel band, and reaches above the model's Nyquist frequency, which a resampler must filter out.
    """
    draw = np.random.RandomState(round(seconds * rate))  # its stream is the same in every release of NumPy
    time = np.arange(round(seconds * rate)) / rate

    def channel() -> np.ndarray:
        pitch = draw.uniform(110, 220) * (1 + 0.3 * np.sin(draw.uniform(2, 5) * time))
        phase = 2 * np.pi * np.cumsum(pitch) / rate
        voice = sum(np.sin(overtone * phase) / overtone for overtone in range(1, 9))
        return 0.2 * voice * np.sin(draw.uniform(9, 14) * time) ** 2 + 0.04 * draw.standard_normal(len(time))

    with wave.open(str(path), "wb") as file:
        file.setparams((channels, 2, rate, 0, "NONE", ""))
        file.writeframes((np.stack([channel() for _ in range(channels)], 1) * 32767).astype("<i2").tobytes())
    return str(path)
