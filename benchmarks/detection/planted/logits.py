"""Faults that produce wrong logits from a correct input to the LM head."""

from __future__ import annotations

from typing import Any

import torch

from benchmarks.detection.planted.parts import Change, change_result


def logits_scaled(model: Any) -> None:
    _change_logits(model, lambda logits: logits * 1.05)


def logits_rounded(model: Any) -> None:
    _change_logits(model, lambda logits: logits.bfloat16().to(logits.dtype))


def one_logit_raised(model: Any) -> None:
    _change_logits(model, lambda logits: logits + (torch.arange(logits.shape[1], device=logits.device) == 100))


def last_logits_zeroed(model: Any) -> None:
    _change_logits(model, lambda logits: torch.cat([logits[:, :-8], logits[:, -8:] * 0], 1))


def _change_logits(model: Any, change: Change) -> None:
    change_result(model.logits_processor, change, "_get_logits")
