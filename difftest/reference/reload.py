"""The jobs of a case with `reload` that run in the reference's interpreter."""

from __future__ import annotations

import math
from pathlib import Path

import torch

from difftest.reference import second_checkpoint as checkpoints
from difftest.reference.captured import CapturedInput
from difftest.reference.step_files import CapturedSteps
from difftest.trace import keys, records
from difftest.trace.capture import Capture
from difftest.trace.plan import Plan


def write_seeded(source: str, seed: int, out: str) -> None:
    checkpoints.write_seeded(Path(source), seed, Path(out))


def write_updated(first: str, second: str, out: str, trust_remote_code: bool) -> None:
    checkpoints.write_updated(Path(first), Path(second), Path(out), trust_remote_code)


def equal_tensors(first: str, second: str, names: list[str], dtype: str) -> list[str]:
    return checkpoints.equal_tensors(Path(first), Path(second), names, dtype)


def hits(folder: str) -> list[int]:
    """Return how many tokens of each input of a job the engine took from its prefix cache."""
    return [captured.skipped for captured in _inputs(folder)]


def logit_error(folder: str, other: str) -> float | None:
    """Return the largest relative distance between two jobs' logits for the same inputs. None if either has none."""
    errors = []
    for pair in zip(_inputs(folder), _inputs(other), strict=True):
        ours, theirs = (next((rows.values.double() for rows in c.rows(keys.ALL_LOGITS)), None) for c in pair)
        if ours is None and theirs is None:  # the other inputs still tell whether the logits moved
            continue
        if ours is None or theirs is None or ours.shape != theirs.shape:
            return None
        # A model may mask some ids with infinity, and NaN on both sides is not a difference.
        same = (ours == theirs) | (ours.isnan() & theirs.isnan())
        size = theirs.nan_to_num(0, 0, 0).norm().clamp(min=1e-30)
        errors.append(float(torch.where(same, 0, ours - theirs).norm() / size))
    return max((math.inf if math.isnan(error) else error for error in errors), default=None)


def _inputs(folder: str) -> list[CapturedInput]:
    capture = Capture(Path(folder).parent, Path(folder).name)
    steps, inputs = CapturedSteps(capture), records.read(capture.plan_file, Plan).inputs
    return [CapturedInput(steps, planned, inputs) for planned in inputs]
