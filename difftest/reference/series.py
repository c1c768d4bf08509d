"""Turn the engine's and the reference's rows of one tensor into a `Series` of errors."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch

from difftest.observe.steps import dtype_name
from difftest.reference import gains
from difftest.reference.captured import FROM_PREFIX_CACHE, Rows
from difftest.reference.conventions import constant_factor, norms, peak_error, ratio
from difftest.reference.quantised import QuantisedKernels
from difftest.reference.tables import Table, packed
from difftest.trace.plan import Plan, PlannedInput
from difftest.trace.replay import Mismatch, Replay, Series, Side

Observer = Callable[[Series, Rows, Table], None]
"""A callback that receives each series, with the engine's and the reference's rows that it was measured from."""


@dataclass(frozen=True, kw_only=True)
class Recorder:
    """Adds the measurements of one input to a `Replay`."""

    plan: Plan
    planned: PlannedInput
    replay: Replay
    quantised: QuantisedKernels | None = None
    observer: Observer | None = None

    def add(
        self,
        point: str,
        side: Side,
        order: int,
        layer: int | None,
        engine: Rows,
        reference: Table,
        rounded: Table | None,
    ) -> Series:
        """Build the series for one tensor, add it to the replay unless it is empty, and return it.

        `reference` comes from the float32 pass and `rounded` from the noise pass. Both have the rows of `engine`. Rows
        from the prefix cache are left out.
        """
        # A row in which the reference is not finite cannot be compared.
        measured = norms(engine.values, reference)
        finite = measured[:, 1] < np.inf
        if not finite.all():
            self.replay.incomplete.setdefault(self.planned.name, f"the reference gives NaN or infinity at {point}")
        keep = (engine.steps.numpy() != FROM_PREFIX_CACHE) & finite
        error = ratio(measured)[keep]
        noise = np.zeros_like(error)
        if rounded is not None and rounded.shape == reference.shape:
            noise = np.fmax(ratio(norms(rounded, reference))[keep], 0)  # fmax turns NaN into 0
        suspect = len(error) and _median(error) > max(2 * _median(noise), 1e-5)
        series = Series(
            input=self.planned.name,
            point=point,
            side=side,
            order=order,
            layer=layer,
            dtype=dtype_name(engine.values),
            positions=packed(engine.positions.numpy()[keep]),
            steps=packed(engine.steps.numpy()[keep]),
            error=packed(error),
            noise=packed(noise),
            factor=constant_factor(engine.values, reference) if suspect else None,
        )
        epsilon = torch.finfo(getattr(torch, self.plan.dtype)).eps
        if self.quantised and rounded is not None and len(noise) and np.square(noise).mean() > epsilon**2:
            found = gains.gains(engine.values, reference, rounded, _median(noise))
            series.gain, series.gain_noise = (packed(gain[keep]) for gain in found)
        if side in ("logits", "sampled"):
            series.peak = packed(peak_error(engine.values, reference).numpy()[keep])
            series.peak_noise = packed(noise if rounded is None else peak_error(rounded, reference).numpy()[keep])
        if series.error:
            self.replay.series.append(series)
            if self.observer is not None:
                self.observer(series, engine, reference)
        return series

    def mismatch(self, point: str, side: Side, layer: int | None, engine: str, reference: str) -> None:
        self.replay.mismatches.append(
            Mismatch(input=self.planned.name, point=point, side=side, layer=layer, engine=engine, reference=reference)
        )


def _median(values: np.ndarray) -> float:
    return float(torch.from_numpy(values).median())
