"""The figures that the judge needs where quantising, not the dtype, sets the rounding baseline.

Quantising is so coarse that one row's error is a single draw: where one channel dominates a row, as at an attention
sink, it can be anything from nothing to 6%, and all of it along the signal. A repeated token repeats that draw.
"""

from __future__ import annotations

import numpy as np
import torch

from difftest.reference.conventions import factors, norms, ratio
from difftest.reference.tables import Table, packed, picked
from difftest.trace.replay import Series

_DISTINCT = 2.0
"""A row rounds independently of the one before it if they differ by this many times the noise."""
_LEAST_SHARE = 0.75
"""No row's noise counts as less than this share of the median, over all inputs, of the same tensor."""


def gains(engine: Table, reference: Table, rounded: Table, noise: float) -> tuple[np.ndarray, np.ndarray]:
    """Return each row's gain error in the engine and in the noise pass.

    Both are NaN for the first row, and for a row that nearly repeats the one before it.
    """
    previous = picked(reference, (torch.arange(len(reference)) - 1).clamp(min=0))
    distinct = ratio(norms(previous, reference)) > _DISTINCT * noise
    found = [(factors(values, reference) - 1).nan_to_num(0, 0, 0).numpy() for values in (engine, rounded)]
    return np.where(distinct, found[0], np.nan), np.where(distinct, found[1], np.nan)


def raise_low_noise(measured: list[Series]) -> None:
    """Give each quantised tensor's noise a floor, since a short input's may be low by chance."""
    quantised = {series.key for series in measured if series.gain}
    by_key: dict[str, list[Series]] = {}
    for series in (series for series in measured if series.key in quantised):
        by_key.setdefault(series.key, []).append(series)
    for group in by_key.values():
        floor = _LEAST_SHARE * np.median(np.concatenate([series.noise for series in group]))
        for series in group:
            series.noise = packed(np.maximum(series.noise, floor))
