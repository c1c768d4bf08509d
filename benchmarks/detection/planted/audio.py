"""Faults in the path from an audio file to Whisper's decoder. The first two are planted before the engine starts."""

from __future__ import annotations

import math
from typing import Any

import torch

from benchmarks.detection.planted.parts import LAYER, around, change_input, is_vllm


def mel_filters_htk() -> None:
    from transformers.models.whisper import feature_extraction_whisper

    around(feature_extraction_whisper, "mel_filter_bank", lambda build, **given: build(**given | {"mel_scale": "htk"}))


def resampled_without_filter() -> None:
    import torchaudio

    def linear(samples: torch.Tensor, orig_freq: int, new_freq: int) -> torch.Tensor:
        places = torch.arange(math.ceil(samples.shape[-1] * new_freq / orig_freq)) * (orig_freq / new_freq)
        padded, before = torch.nn.functional.pad(samples, (0, 2)), places.long()
        return torch.lerp(padded[..., before], padded[..., before + 1], places.frac())

    torchaudio.functional.resample = linear
    torchaudio.transforms.Resample.forward = lambda self, samples: linear(samples, self.orig_freq, self.new_freq)


def frames_of_neighbour(model: Any) -> None:
    frames = model.config.max_source_positions
    change_input(_stacks(model).decoder.layers[LAYER].encoder_attn.kv_proj, lambda rows: rows.roll(frames, 0))


def encoder_attention_halved(model: Any) -> None:
    def by_halves(attend: Any, hidden_states: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
        return torch.cat([attend(half.contiguous(), *args, **kwargs) for half in hidden_states.chunk(2, -2)], -2)

    around(_stacks(model).encoder.layers[LAYER].self_attn, "forward", by_halves)


def _stacks(model: Any) -> Any:
    return model.model if is_vllm(model) else model
