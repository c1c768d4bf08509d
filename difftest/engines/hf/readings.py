"""The ways in which an engine's tensors can be read as one of the reference's, and the choice among them.

The reading that fits best is taken. A fault cannot hide behind that: whatever the engine really passed on is also
the input of a later point.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

import torch

SLOTS = {"in": ("in", "in.added"), "out": ("out", "out.residual", "out.stream")}
_SCALED_MISFIT = 0.02


def relative_error(values: torch.Tensor, reference: torch.Tensor) -> torch.Tensor:
    """[rows, ...] -> [rows]. Per row, since a few tokens' huge activations dominate any norm over all of them."""
    values, reference = values.flatten(1).float(), reference.flatten(1).float()
    distance = torch.linalg.vector_norm(values - reference, dim=1, dtype=torch.float64)
    size = torch.linalg.vector_norm(reference, dim=1, dtype=torch.float64)
    return (distance / size.clamp_min(1e-30)).clamp_max(1e9).where(distance.isfinite(), torch.nan).float()


def peak_error(values: torch.Tensor, reference: torch.Tensor) -> torch.Tensor:
    """[rows, width] -> [rows]. A norm over a whole vocabulary hides what happens to a few of its entries."""
    reference = reference.float()
    return ((values.float() - reference).abs().amax(1) / reference.abs().amax(1).clamp_min(1e-30)).nan_to_num(0.0, 1e9)


def misfit(values: torch.Tensor, reference: torch.Tensor) -> float:
    """The typical row's error, which a fault in some of the rows does not sway."""
    every = 1 + len(values) // 64
    return float(relative_error(values[::every], reference[::every]).nan_to_num(1e9).median())


@dataclass(frozen=True)
class Reading:
    name: str
    copies: list[torch.Tensor]
    """More than one where the ranks should each hold the whole value, and they differ."""

    def divided_by(self, scale: float) -> Reading:
        return Reading(f"scaled {self.name}", [copy.float() / scale for copy in self.copies])

    def worst(self, reference: torch.Tensor) -> tuple[torch.Tensor, int | None]:
        if len(self.copies) == 1:
            return self.copies[0], None
        errors = [float(relative_error(copy, reference).nan_to_num(1e9).max()) for copy in self.copies]
        rank = errors.index(max(errors))
        return self.copies[rank], rank


def readings(slots: Mapping[str, list[torch.Tensor]]) -> Iterator[Reading]:
    """`slots`: each slot's [rows, width] on each rank."""
    for slot in ("in.added", "in", "out.stream", "out"):
        if slots.get(slot):
            yield from _over_ranks(slot, slots[slot])
    outputs, residuals = slots.get("out", []), slots.get("out.residual", [])
    if outputs and [t.shape for t in outputs] == [t.shape for t in residuals]:
        sums = [output.float() + residual.float() for output, residual in zip(outputs, residuals, strict=True)]
        yield next(_over_ranks("out + residual", sums))
        if len(outputs) > 1 and all(output.shape == outputs[0].shape for output in outputs):
            yield Reading("partial out + residual", [_summed(outputs) + residuals[0].float()])


def best(candidates: list[Reading], reference: torch.Tensor) -> Reading | None:
    fitting = [reading for reading in candidates if all(copy.shape == reference.shape for copy in reading.copies)]
    if len(fitting) < 2:
        return next(iter(fitting), None)
    # Ranks that hold the whole value fit as well as the best of them does, so that one bad rank is seen as that.
    return min(fitting, key=lambda reading: min(misfit(copy, reference) for copy in reading.copies))


def constant_factor(values: torch.Tensor, reference: torch.Tensor) -> float | None:
    """The factor that accounts for most of the error, if one does."""
    values, reference = values.flatten(1).float(), reference.flatten(1).float()
    factor = float(((values * reference).sum(1) / reference.square().sum(1)).nanmedian())
    explained = abs(factor - 1) > 1e-4 and misfit(values, reference * factor) < 0.4 * misfit(values, reference)
    return factor if explained else None


def stream_scale(candidates: Iterable[Reading], reference: torch.Tensor) -> float | None:
    """A factor well away from 1 that, by itself, turns the reference into one of the readings."""
    for values in (reading.copies[0] for reading in candidates if reading.copies[0].shape == reference.shape):
        factor = constant_factor(values, reference) if len(values) else None
        if factor and factor > 0 and not 0.8 < factor < 1.25 and misfit(values, reference * factor) < _SCALED_MISFIT:
            return 1 / round(1 / factor, 2) if factor < 1 else round(factor, 2)  # a config's figure, less the noise
    return None


def _over_ranks(name: str, ranks: list[torch.Tensor]) -> Iterator[Reading]:
    alike = all(tensor.shape == ranks[0].shape for tensor in ranks)
    if alike and all(torch.equal(tensor, ranks[0]) for tensor in ranks[1:]):
        yield Reading(name, ranks[:1])
        return
    yield Reading(name, ranks)
    if alike:
        yield Reading(f"partial {name}", [_summed(ranks)])
        yield Reading(f"sharded {name}", [torch.cat(ranks, -1)])


def _summed(ranks: list[torch.Tensor]) -> torch.Tensor:
    return torch.stack(ranks).float().sum(0)
