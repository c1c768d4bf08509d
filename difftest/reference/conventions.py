"""The ways in which an engine's tensors can be read as one of the reference's, and the choice among them.

The reading that fits best is taken. A fault cannot hide behind that: whatever the engine really passed on is also
the input of a later point.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch

from difftest.reference.tables import Table, by_row, derived, equal, picked

SLOTS = {"in": ("in", "in.added"), "out": ("out", "out.residual", "out.stream")}
_SCALED_MISFIT = 0.02
_WIDEST_IN_FLOAT32, _LEAST_IN_FLOAT32 = 1 << 18, 1e-9
"""A longer sum of squares loses digits in float32, and a smaller norm's squares come near underflow."""


def norms(values: Table, reference: Table) -> np.ndarray:
    """[rows, ...] -> [rows, 2] in float64: the distance between the two, and the size of the reference.

    In numpy from here on, whose operations on a few numbers cost a fraction of torch's.
    """
    found = by_row(_norms, values, reference).numpy().astype(np.float64)
    if len(found) and not (found.max() < np.inf and found[:, 1].min() > _LEAST_IN_FLOAT32):
        (rows,) = np.nonzero(~np.isfinite(found).all(1) | (found[:, 1] <= _LEAST_IN_FLOAT32))
        again = (picked(table, torch.from_numpy(rows)) for table in (values, reference))
        found[rows] = by_row(partial(_norms, dtype=torch.float64), *again).numpy()
    return found


def _norms(values: torch.Tensor, reference: torch.Tensor, dtype: torch.dtype | None = None) -> torch.Tensor:
    values, reference = values.flatten(1).float(), reference.flatten(1).float()
    dtype = torch.float64 if reference.shape[1] > _WIDEST_IN_FLOAT32 else dtype
    sides = (values - reference, reference)
    return torch.stack([torch.linalg.vector_norm(side, dim=1, dtype=dtype) for side in sides], 1).detach()


def ratio(measured: np.ndarray) -> np.ndarray:
    """From `norms` to the relative error."""
    distance = np.where(measured[:, 0] < np.inf, measured[:, 0], np.nan)
    return np.minimum(distance / np.maximum(measured[:, 1], 1e-30), 1e9).astype(np.float32)


def relative_error(values: Table, reference: Table) -> torch.Tensor:
    """[rows, ...] -> [rows]. Per row, since a few tokens' huge activations dominate any norm over all of them."""
    return torch.from_numpy(ratio(norms(values, reference)))


def overall_error(values: Table, reference: Table) -> float:
    return float(ratio(np.linalg.norm(norms(values, reference), axis=0, keepdims=True))[0])


def peak_error(values: Table, reference: Table) -> torch.Tensor:
    """[rows, width] -> [rows]. A norm over a whole vocabulary hides what happens to a few of its entries."""

    def peak(values: torch.Tensor, reference: torch.Tensor) -> torch.Tensor:
        reference = reference.float()
        return (values.float() - reference).abs_().amax(1) / reference.abs().amax(1).clamp_min(1e-30)

    return by_row(peak, values, reference).nan_to_num(0.0, 1e9)


def misfit(values: Table, reference: Table) -> float:
    """The typical row's error, which a fault in some of the rows does not sway."""
    return float(relative_error(sample(values), sample(reference)).nan_to_num(1e9).median())


def sample(table: Table) -> Table:
    """The rows that `misfit` looks at. A sample is its own sample."""
    every = 1 + len(table) // 64
    if every == 1 or isinstance(table, torch.Tensor):
        return table[::every] if every > 1 else table
    return picked(table, torch.arange(0, len(table), every))


@dataclass(frozen=True)
class Reading:
    name: str
    copies: Sequence[Table]
    """More than one where the ranks should each hold the whole value, and they differ."""

    def divided_by(self, scale: float) -> Reading:
        return self._mapped("scaled", lambda rows: rows.float() / scale)

    def as_probabilities(self) -> Reading:
        return self._mapped("softmax of", lambda rows: rows.float().softmax(1))

    def _mapped(self, prefix: str, compute: Callable[[torch.Tensor], torch.Tensor]) -> Reading:
        return Reading(f"{prefix} {self.name}", [derived(compute, copy) for copy in self.copies])

    def worst(self, reference: torch.Tensor) -> tuple[torch.Tensor, int | None]:
        if len(self.copies) == 1:
            return self.copies[0][:], None
        errors = [float(relative_error(copy, reference).nan_to_num(1e9).max()) for copy in self.copies]
        rank = errors.index(max(errors))
        return self.copies[rank][:], rank


def readings(slots: Mapping[str, Sequence[Table]]) -> Iterator[Reading]:
    """`slots`: each slot's [rows, width] on each rank."""
    for slot in ("in.added", "in", "out.stream", "out"):
        if slots.get(slot):
            yield from _over_ranks(slot, slots[slot])
    outputs, residuals = slots.get("out", []), slots.get("out.residual", [])
    if outputs and [t.shape for t in outputs] == [t.shape for t in residuals]:
        sums = [derived(_added, *pair) for pair in zip(outputs, residuals, strict=True)]
        yield next(_over_ranks("out + residual", sums))
        if len(outputs) > 1 and all(output.shape == outputs[0].shape for output in outputs):
            yield Reading("partial out + residual", [derived(_added, derived(_summed, *outputs), residuals[0])])


def are_probabilities(reference: torch.Tensor) -> bool:
    """A router returns these in one implementation, and their logits in another."""
    row = reference[:1].float()
    return bool((row >= 0).all()) and abs(float(row.sum()) - 1) < 0.02


def best(candidates: list[Reading], reference: torch.Tensor) -> Reading | None:
    fitting = [reading for reading in candidates if all(copy.shape == reference.shape for copy in reading.copies)]
    if len(fitting) < 2:
        return next(iter(fitting), None)
    # Ranks that hold the whole value fit as well as the best of them does, so that one bad rank is seen as that.
    return min(fitting, key=lambda reading: min(misfit(copy, reference) for copy in reading.copies))


def constant_factor(values: Table, reference: Table) -> float | None:
    """The factor that accounts for most of the error, if one does."""

    def factors(values: torch.Tensor, reference: torch.Tensor) -> torch.Tensor:
        values, reference = values.flatten(1).float(), reference.flatten(1).float()
        return (values * reference).sum(1) / reference.square().sum(1)

    factor = float(by_row(factors, values, reference).nanmedian())
    explained = abs(factor - 1) > 1e-4 and misfit(values, _times(reference, factor)) < 0.4 * misfit(values, reference)
    return factor if explained else None


def stream_scale(candidates: Iterable[Reading], reference: Table) -> float | None:
    """A factor well away from 1 that, by itself, turns the reference into one of the readings."""
    for values in (reading.copies[0] for reading in candidates if reading.copies[0].shape == reference.shape):
        factor = constant_factor(values, reference) if len(values) else None
        far = factor and factor > 0 and not 0.8 < factor < 1.25
        if factor and far and misfit(values, _times(reference, factor)) < _SCALED_MISFIT:
            return 1 / round(1 / factor, 2) if factor < 1 else round(factor, 2)  # a config's figure, less the noise
    return None


def _over_ranks(name: str, ranks: Sequence[Table]) -> Iterator[Reading]:
    alike = all(tensor.shape == ranks[0].shape for tensor in ranks)
    if alike and all(equal(tensor, ranks[0]) for tensor in ranks[1:]):
        yield Reading(name, ranks[:1])
        return
    yield Reading(name, ranks)
    if alike:
        yield Reading(f"partial {name}", [derived(_summed, *ranks)])
        yield Reading(f"sharded {name}", [derived(lambda *shards: torch.cat(shards, -1), *ranks)])


def _summed(*ranks: torch.Tensor) -> torch.Tensor:
    return torch.stack(ranks).float().sum(0)


def _added(output: torch.Tensor, residual: torch.Tensor) -> torch.Tensor:
    return output.to(torch.float32, copy=True).add_(residual.float())


def _times(table: Table, factor: float) -> Table:
    return derived(lambda rows: rows.float() * factor, table)
