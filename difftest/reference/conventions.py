"""Find the convention by which an engine's tensors correspond to one tensor of the reference, and measure the error.

Where transformers has one tensor, an engine may have a branch and a residual that are still to be added, and each rank
may hold the full value, a partial sum or a shard. The capture stores whatever is there, in slots (see `observe.calls`).
This module builds every plausible combination and picks the one closest to the reference.

That choice cannot hide a fault, because whatever the engine really passed on is also the input of a later point.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch

from difftest.reference.tables import Table, by_row, derived, equal, picked

SLOTS = {"in": ("in", "in.added"), "out": ("out", "out.residual", "out.stream")}
_MAX_SCALED_ERROR = 0.02
_NEAR = 0.1
_MAX_FLOAT32_WIDTH, _MIN_FLOAT32_NORM = 1 << 18, 1e-9
"""Limits for norms in float32: a longer sum of squares loses digits, and a smaller norm's squares nearly underflow."""


def norms(values: Table, reference: Table) -> np.ndarray:
    """Return the L2 norms of ``values - reference`` and of `reference` for each row: [rows, ...] -> [rows, 2].

    Rows that overflow or nearly underflow in float32 are recomputed in float64. The result is a float64 numpy array,
    because numpy's operations on a few numbers cost a fraction of torch's.
    """
    found = by_row(_norms, values, reference).numpy().astype(np.float64)
    if len(found) and not (found.max() < np.inf and found[:, 1].min() > _MIN_FLOAT32_NORM):
        (rows,) = np.nonzero(~np.isfinite(found).all(1) | (found[:, 1] <= _MIN_FLOAT32_NORM))
        again = (picked(table, torch.from_numpy(rows)) for table in (values, reference))
        found[rows] = by_row(partial(_norms, dtype=torch.float64), *again).numpy()
    return found


def _norms(values: torch.Tensor, reference: torch.Tensor, dtype: torch.dtype | None = None) -> torch.Tensor:
    values, reference = values.flatten(1).float(), reference.flatten(1).float()
    dtype = torch.float64 if reference.shape[1] > _MAX_FLOAT32_WIDTH else dtype
    sides = (values - reference, reference)
    return torch.stack([torch.linalg.vector_norm(side, dim=1, dtype=dtype) for side in sides], 1).detach()


def ratio(measured: np.ndarray) -> np.ndarray:
    """Convert the result of `norms` to relative errors, [rows], capped at 1e9. A non-finite distance gives NaN."""
    distance = np.where(measured[:, 0] < np.inf, measured[:, 0], np.nan)
    return np.minimum(distance / np.maximum(measured[:, 1], 1e-30), 1e9).astype(np.float32)


def relative_error(values: Table, reference: Table) -> torch.Tensor:
    """Return the relative L2 error of each row: [rows, ...] -> [rows].

    It is per row because a few tokens' huge activations dominate any norm over all tokens.
    """
    return torch.from_numpy(ratio(norms(values, reference)))


def overall_error(values: Table, reference: Table) -> float:
    """Return the relative L2 error of all rows together."""
    return float(ratio(np.linalg.norm(norms(values, reference), axis=0, keepdims=True))[0])


def peak_error(values: Table, reference: Table) -> torch.Tensor:
    """Return each row's largest error over its largest reference value: [rows, width] -> [rows].

    A norm over the full vocabulary would hide an error in a few logits.
    """

    def peak(values: torch.Tensor, reference: torch.Tensor) -> torch.Tensor:
        reference = reference.float()
        return (values.float() - reference).abs_().amax(1) / reference.abs().amax(1).clamp_min(1e-30)

    return by_row(peak, values, reference).nan_to_num(0.0, 1e9)


def median_error(values: Table, reference: Table) -> float:
    """Return the median relative error of a sample of rows. A fault in a minority of rows does not affect it."""
    return float(relative_error(sample(values), sample(reference)).nan_to_num(1e9).median())


def sample(table: Table) -> Table:
    """Return at most 64 evenly spaced rows. Sampling the result again returns the same rows."""
    every = 1 + len(table) // 64
    if every == 1 or isinstance(table, torch.Tensor):
        return table[::every] if every > 1 else table
    return picked(table, torch.arange(0, len(table), every))


@dataclass(frozen=True)
class Convention:
    """One interpretation of an engine's tensors, such as "out + residual", and the resulting [rows, width] value."""

    name: str
    copies: Sequence[Table]
    """The value. There is one for each rank if every rank should hold the full value but the ranks differ."""

    def divided_by(self, scale: float) -> Convention:
        return self._mapped("scaled", lambda rows: rows.float() / scale)

    def as_probabilities(self) -> Convention:
        return self._mapped("softmax of", lambda rows: rows.float().softmax(1))

    def reordered(self, rows: torch.Tensor) -> Convention:
        return Convention(f"reordered {self.name}", [copy[:][rows] for copy in self.copies])

    def _mapped(self, prefix: str, compute: Callable[[torch.Tensor], torch.Tensor]) -> Convention:
        return Convention(f"{prefix} {self.name}", [derived(compute, copy) for copy in self.copies])

    def worst(self, reference: torch.Tensor) -> tuple[torch.Tensor, int | None]:
        """Return the copy that is furthest from `reference`, and its rank (None if there is only one copy)."""
        if len(self.copies) == 1:
            return self.copies[0][:], None
        errors = [float(relative_error(copy, reference).nan_to_num(1e9).max()) for copy in self.copies]
        rank = errors.index(max(errors))
        return self.copies[rank][:], rank


def candidates(slots: Mapping[str, Sequence[Table]]) -> Iterator[Convention]:
    """Yield every convention that the recorded slots allow. `slots` maps a slot to its [rows, width] on each rank."""
    for slot in ("in.added", "in", "out.stream", "out"):
        if slots.get(slot):
            yield from _over_ranks(slot, slots[slot])
    outputs, residuals = slots.get("out", []), slots.get("out.residual", [])
    if outputs and [t.shape for t in outputs] == [t.shape for t in residuals]:
        sums = [derived(_added, *pair) for pair in zip(outputs, residuals, strict=True)]
        yield next(_over_ranks("out + residual", sums))
        if len(outputs) > 1 and all(output.shape == outputs[0].shape for output in outputs):
            yield Convention("partial out + residual", [derived(_added, derived(_summed, *outputs), residuals[0])])


def are_probabilities(reference: torch.Tensor) -> bool:
    """Return whether the first row is a distribution. Some routers return probabilities where others return logits."""
    row = reference[:1].float()
    return bool((row >= 0).all()) and abs(float(row.sum()) - 1) < 0.02


def best(options: list[Convention], reference: torch.Tensor, split_experts: bool = False) -> Convention | None:
    """Return the convention that is closest to `reference`, or None if none has its shape.

    With `split_experts`, one rank may hold all the experts of most tokens, so that its share of a partial sum looks
    like the full value. Ranks that differ are then taken as partial sums, unless one is far closer on its worst row.
    """
    fitting = [convention for convention in options if all(copy.shape == reference.shape for copy in convention.copies)]
    if len(fitting) < 2:
        return next(iter(fitting), None)
    # A replicated value is scored by its best rank. Otherwise one faulty rank could make a partial sum fit better.
    errors = [min(median_error(copy, reference) for copy in convention.copies) for convention in fitting]
    closest = fitting[errors.index(min(errors))]
    total = next((c for c in fitting if c.name == f"partial {closest.name}"), None) if split_experts else None
    if total is None or all(median_error(copy, closest.copies[0]) < _NEAR for copy in closest.copies[1:]):
        return closest
    worst = [float(relative_error(copy, reference).nan_to_num(1e9).max()) for copy in (*total.copies, *closest.copies)]
    return closest if min(worst[1:]) < _NEAR * worst[0] else total


def factors(values: Table, reference: Table) -> torch.Tensor:
    """Return the multiple of each row of `reference` that is closest to that row of `values`: [rows, ...] -> [rows]."""

    def projected(values: torch.Tensor, reference: torch.Tensor) -> torch.Tensor:
        values, reference = values.flatten(1).float(), reference.flatten(1).float()
        return (values * reference).sum(1) / reference.square().sum(1)

    return by_row(projected, values, reference)


def constant_factor(values: Table, reference: Table) -> float | None:
    """Return the factor `f` for which `values` is about ``f * reference``, if that explains most of the error."""
    factor = float(factors(values, reference).nanmedian())
    explained = abs(factor - 1) > 1e-4 and _error_at(factor, values, reference) < 0.4 * median_error(values, reference)
    return factor if explained else None


def stream_scale(options: Iterable[Convention], reference: Table) -> float | None:
    """Return a positive factor, far from 1, that alone turns `reference` into one of `options`, if there is one."""
    for values in (convention.copies[0] for convention in options if convention.copies[0].shape == reference.shape):
        factor = constant_factor(values, reference) if len(values) else None
        far = factor and factor > 0 and not 0.8 < factor < 1.25
        if factor and far and _error_at(factor, values, reference) < _MAX_SCALED_ERROR:
            # Rounding removes the noise, and recovers the constant from the config.
            return 1 / round(1 / factor, 2) if factor < 1 else round(factor, 2)
    return None


def _over_ranks(name: str, ranks: Sequence[Table]) -> Iterator[Convention]:
    """Yield the ways to combine a tensor over ranks: replicated, partial sums, or shards of the last axis."""
    alike = all(tensor.shape == ranks[0].shape for tensor in ranks)
    if alike and all(equal(tensor, ranks[0]) for tensor in ranks[1:]):
        yield Convention(name, ranks[:1])
        return
    yield Convention(name, ranks)
    if alike:
        yield Convention(f"partial {name}", [derived(_summed, *ranks)])
        yield Convention(f"sharded {name}", [derived(lambda *shards: torch.cat(shards, -1), *ranks)])


def _summed(*ranks: torch.Tensor) -> torch.Tensor:
    return torch.stack(ranks).float().sum(0)


def _added(output: torch.Tensor, residual: torch.Tensor) -> torch.Tensor:
    return output.to(torch.float32, copy=True).add_(residual.float())


def _error_at(factor: float, values: Table, reference: Table) -> float:
    """Return the median error that remains once `reference` is multiplied by `factor`."""
    return median_error(values, derived(lambda rows: rows.float() * factor, reference))
