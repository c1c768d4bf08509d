"""Compare the tensors from the engine's processor, such as pixel values, with the reference's."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch

from difftest.findings import Gap, Stage
from difftest.reference import positions, resizing, waveforms
from difftest.reference.captured import CapturedInput, Rows
from difftest.reference.model import ReferenceModel
from difftest.reference.series import Recorder


def compare(
    reference: ReferenceModel, captured: CapturedInput, tensors: dict[str, torch.Tensor], recorder: Recorder
) -> dict[str, Any]:
    """Record the differences, and return the processor outputs with which the reference follows the engine."""
    planned, replay = recorder.planned, recorder.replay
    encode: waveforms.Encode = partial(reference.processor_outputs, planned)
    if planned.audio:
        heard, encode = waveforms.follow(planned, tensors, reference.frontend.processor, encode)
        replay.waveforms.append(heard)
    resize = resizing.recognise(tensors, encode(), encode)
    encoded = resize.encoded
    if resize.in_float:
        replay.notes.append("The engine resizes images in floating point, so the replay did too.")
    if resize.other_filter:
        replay.other_filter.append(planned.name)
    if "pixel_values" in encoded and not any(name.startswith("pixel_values") for name in tensors):
        reason = "The engine's pixel_values could not be read. Only the input of its vision tower was compared."
        replay.gaps.append(Gap(stage=Stage.PROCESSOR, reason=reason))
    has_positions = planned.videos and planned.name not in replay.incomplete
    if has_positions and (
        found := positions.compare(reference.model("float32"), planned.all_ids, encoded, captured, tensors)
    ):
        replay.positions[planned.name] = found[0]
        encoded = encoded | {"position_ids": found[1]}
    for name, engine in tensors.items():
        ours = encoded.get(name)
        if torch.is_tensor(ours) and ours.shape != encoded["input_ids"].shape:
            _compare_tensor(name, engine, ours, recorder)
    return encoded


def _compare_tensor(name: str, engine: torch.Tensor, ours: torch.Tensor, recorder: Recorder) -> None:
    if ours.is_floating_point() and not engine.is_floating_point():
        recorder.replay.notes.append(f"The engine normalises {name} later, so they are compared in the tower.")
    elif ours.numel() != engine.numel():
        recorder.mismatch(name, "media", None, f"{engine.numel()} values", f"{ours.numel()}, as {[*ours.shape]}")
    else:
        zero = torch.zeros(1, dtype=torch.long)
        recorder.add(name, "media", -1, None, Rows(engine[None], zero, zero), ours.reshape(1, -1), None)
