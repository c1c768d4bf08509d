"""Estimate the disk space for one engine's capture and replay, and reduce the plan if that exceeds the budget.

Positions are never dropped, because a module is replayed from its input at every position. These are dropped, in order
and only as far as needed: rows of logits, inputs past the first few, the parts and caches of layers, and all inputs but
the first.
"""

from __future__ import annotations

import math
from bisect import bisect_left
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace

from difftest.errors import CouldNotTest
from difftest.findings import Gap, Stage
from difftest.trace.capture import CROSS_KINDS, ROW_KINDS
from difftest.trace.plan import LEFT_OUT, Plan, PlannedInput, Point

_MIN_LOGIT_ROWS = 8
_FEW_INPUTS = 8
"""Inputs are cut to this many before any layer is thinned: all layers on a few inputs show more than the reverse."""
_BLOCK_TENSORS = 3
"""Tensors stored per block: output, residual and stream. A part adds one, as its input is the previous output."""
_FILE = 8192
"""The overhead of one file in bytes: its header and the unused end of its last disk block."""
_MAX_PASS_CACHE = 512 << 20


@dataclass(frozen=True, kw_only=True)
class Sizes:
    """The model sizes that the estimate needs in addition to the plan."""

    width: int
    vocabulary: int
    ranks: int = 1
    tower_elements: Mapping[str, int] = field(default_factory=dict)
    """Input -> the number of elements in one vision tower activation for its images."""
    mixtures: Collection[str] = ()
    """The parts that route to experts. They are always captured, because detecting a near tie needs their input."""
    layer_types: Sequence[str] = ()


def in_gigabytes(count: float) -> str:
    return f"{count / 1e9:.0f} GB" if count >= 1e11 else f"{count / 1e9:.3g} GB"


def pass_cache_limit(budget: int | None) -> int:
    """Return the bytes of disk in which the reference may cache its passes without injection, for other engines."""
    return _MAX_PASS_CACHE if budget is None else min(_MAX_PASS_CACHE, budget // 10)


def estimate(plan: Plan, sizes: Sizes, budget: int | None = None) -> int:
    """Return a high estimate in bytes. Inputs are replayed one at a time, so only the largest spill counts."""
    cost = _Cost(plan, sizes)
    kept = min(pass_cache_limit(budget), sum(map(cost.alone, plan.inputs)))
    return sizes.ranks * sum(map(cost.captured, plan.inputs)) + max(map(cost.spilled, plan.inputs)) + kept


def for_streaming(plan: Plan, sizes: Sizes) -> int:
    """Return what a reference that runs all inputs together needs beyond the `estimate`.

    This depends on the machine, so it is no part of the budget. Most of the stress workload is only screened.
    """
    cost = _Cost(plan, sizes)
    own = [planned for planned in plan.inputs if not planned.group]
    return sum(map(cost.waiting, plan.inputs)) + sum(map(cost.spilled, own)) - max(map(cost.spilled, own), default=0)


def fit(with_inputs: Callable[[int], Plan], inputs: Sequence[str], sizes: Sizes, budget: int | None) -> Plan:
    """Return the plan, reduced as far as `budget` requires. Raise `CouldNotTest` if no plan fits.

    ``with_inputs(n)`` builds the plan for the first n of the case's `inputs`, including the inputs derived from them.
    """
    full = with_inputs(len(inputs))
    full = replace(full, disk_bytes=estimate(full, sizes, budget))
    if budget is None or full.disk_bytes <= budget:
        return full
    thinnable = _blocks_to_thin(full, sizes)

    def thinned(rows: int, count: int, closed: int) -> Plan:
        blocks = set(thinnable[:closed])
        parts = [p.name for p in full.points if p.block in blocks and p.name not in sizes.mixtures]
        plan = replace(full if count == len(inputs) else with_inputs(count), logit_rows=rows, left_out=parts)
        return replace(plan, disk_bytes=estimate(plan, sizes, budget), gaps=[*plan.gaps])

    few, rows = min(len(inputs), _FEW_INPUTS), _MIN_LOGIT_ROWS
    # Each step is (logit rows, inputs, thinned blocks). The plans shrink along the list, so it can be bisected.
    steps = [
        *((rows, count, 0) for count in range(len(inputs), few - 1, -1)),
        *((rows, few, closed) for closed in range(1, len(thinnable) + 1)),
        *((rows, count, len(thinnable)) for count in range(few - 1, 0, -1)),
    ]
    found = bisect_left(steps, True, key=lambda step: thinned(*step).disk_bytes <= budget)
    if found == len(steps):
        least, limit = in_gigabytes(_budget_for(thinned(*steps[-1]), sizes)), in_gigabytes(budget)
        raise CouldNotTest(
            f"Even the smallest capture would take about {least} of disk, and disk_budget is {limit}. "
            f'Raise it, shorten the input "{inputs[0]}", or set "layers".'
        )
    plan, count = thinned(*steps[found]), steps[found][1]
    if plan.logit_rows < min(full.logit_rows, max(len(planned.ids) for planned in plan.inputs)):
        reason = f"Of each step of a prefill, all but {plan.logit_rows} positions were {LEFT_OUT}."
        plan.gaps.append(Gap(stage=Stage.LOGITS, reason=reason))
    if count < len(inputs):
        reason = f'{len(inputs) - count} of the {len(inputs)} inputs, from "{inputs[count]}" on, were {LEFT_OUT}.'
        if any(item.media for item in full.inputs) and not any(item.media for item in plan.inputs):
            reason += " No input with media was kept, so the audio or the vision tower did not run."
        plan.gaps.append(Gap(stage=Stage.ACTIVATIONS, reason=reason))
    return plan


def _budget_for(plan: Plan, sizes: Sizes) -> int:
    """Return a budget that `plan` fits in, rounded up to three digits so that the printed figure is enough.

    This iterates because the reference's pass cache grows with the budget.
    """
    budget = 0
    while (needed := estimate(plan, sizes, budget)) > budget:
        unit = 10 ** max(0, len(str(needed)) - 3)
        budget = math.ceil(needed / unit) * unit
    return budget


def _blocks_to_thin(plan: Plan, sizes: Sizes) -> list[str]:
    """Return the blocks in the order in which their parts are dropped.

    The first block of each kind is never thinned. At any point in the order, the rest are spread over the depth.
    """
    blocks = [point for point in plan.points if point.kind == "block" and not point.tower]
    parts: dict[str | None, list[str]] = {}
    for point in plan.points:
        parts.setdefault(point.block, []).append(point.name)

    def kind(number: int, block: Point) -> str:
        own = [(name.removeprefix(block.name), name in sizes.mixtures) for name in parts.get(block.name, ())]
        return repr((own, plan.cache_shapes.get(str(block.layer)), sizes.layer_types[number : number + 1]))

    firsts = {kind(number, block): number for number, block in reversed([*enumerate(blocks)])}
    kept, order = [*firsts.values()], []
    while rest := [number for number in range(len(blocks)) if number not in kept]:
        kept.append(farthest := max(rest, key=lambda number: min(abs(number - other) for other in kept)))
        order.append(blocks[farthest].name)
    return order[::-1]


class _Cost:
    """The estimated bytes on disk for each input of a plan."""

    def __init__(self, plan: Plan, sizes: Sizes) -> None:
        self._plan, self._sizes = plan, sizes
        self._item = 4 if plan.dtype == "float32" else 2
        self._blocks, left_out = plan.layers or 1, set(plan.left_out)
        closed = plan.left_out_parts()
        parts = [p for p in plan.points if p.kind == "part" and not p.tower and p.name not in left_out]
        self._parts = sum(2 if part.block in closed else 1 for part in parts)
        self._tower = sum(point.tower for point in plan.points)
        self._row = self._state = self._all_rows = self._cross = 0
        for layer, shapes in plan.cache_shapes.items():
            for kind, shape in shapes.items():
                kept = plan.cache_point(int(layer), kind) not in left_out
                if kind in ROW_KINDS:
                    self._row, self._all_rows = self._row + kept * math.prod(shape), self._all_rows + math.prod(shape)
                elif kind in CROSS_KINDS:
                    self._cross += plan.encoder_frames * math.prod(shape)
                else:
                    self._state += kept * math.prod(shape)
        if plan.reference is None:  # without a reference, the cache shapes are unknown
            self._row = 2 * self._blocks * sizes.width

    def captured(self, planned: PlannedInput) -> int:
        """Return the size of one rank's step files."""
        row = (_BLOCK_TENSORS * self._blocks + self._parts) * self._sizes.width + self._row
        steps = self._steps(planned)
        logits = (sum(min(step, self._plan.logit_rows) for step in steps) + len(steps)) * self._sizes.vocabulary
        tensors = (len(planned.all_ids) * row + 2 * self._in_tower(planned) + self._cross) * self._item
        return tensors + 4 * logits + len(steps) * (4 * self._state + (self._blocks + 3) * _FILE)

    def spilled(self, planned: PlannedInput) -> int:
        """Return the size of what the replay spills between its passes."""
        if self._plan.reference is None:
            return 0
        tokens, steps, width = len(planned.all_ids), self._steps(planned), self._sizes.width
        logits = sum(min(step, self._plan.logit_rows) for step in steps) * self._sizes.vocabulary
        each_pass = tokens * self._all_rows + 2 * logits + len(steps) * self._state + self._cross
        exact = 4 * (each_pass + tokens * self._blocks * width)
        visits = tokens * (self._blocks + 2 * self._parts) * width + 2 * self._in_tower(planned)
        return exact if self._item == 4 else exact + self._item * (each_pass + visits)

    def waiting(self, planned: PlannedInput) -> int:
        """Return the size of a float32 pass's block outputs and cache, which wait on disk while other inputs run."""
        return 4 * (len(planned.all_ids) * ((self._blocks + 3) * self._sizes.width + self._all_rows) + self._state)

    def alone(self, planned: PlannedInput) -> int:
        """Return the size of the reference's cached passes without injection."""
        return len(planned.all_ids) * (4 * self._blocks * self._sizes.width + 6 * self._sizes.vocabulary)

    def _in_tower(self, planned: PlannedInput) -> int:
        return self._tower * self._sizes.tower_elements.get(planned.name, 0)

    def _steps(self, planned: PlannedInput) -> list[int]:
        """Return the number of tokens in each of the input's steps."""
        prompt = len(planned.ids)
        chunk = self._plan.chunk or prompt or 1
        return [min(chunk, prompt - start) for start in range(0, prompt, chunk)] + [1] * len(planned.decode_ids or ())
