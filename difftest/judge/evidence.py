"""What the judge is given, and what each stage gives back."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from difftest.case import Tolerance
from difftest.findings import Finding, Gap, Phase
from difftest.trace.capture import Aligned, Crash, Inventory, Loaded, Processed, Ready
from difftest.trace.plan import Plan, PlannedInput
from difftest.trace.replay import Replay, Served


@dataclass(kw_only=True)
class Evidence:
    plan: Plan
    version: str | None = None
    has_args: bool = False
    config: dict[str, Any] = field(default_factory=dict)
    checkpoint: list[Finding] = field(default_factory=list)
    loaded: list[Loaded] = field(default_factory=list)
    ready: list[Ready] = field(default_factory=list)
    aligned: list[Aligned] = field(default_factory=list)
    processed: Processed = field(default_factory=Processed)
    crash: Crash | None = None
    replay: Replay = field(default_factory=Replay)
    misaligned: list[str] = field(default_factory=list)
    """Each ``point|side`` that turned out to mean something else in the engine than in the reference."""
    tolerance: Tolerance | None = None
    served: Served | None = None
    unreadable: str | None = None
    """Why the run as served is all that there is."""
    peer_ids: dict[str, list[int]] = field(default_factory=dict)
    """Where another engine is the reference: its own ids for each input."""
    inventories: list[Inventory] = field(default_factory=list)
    usual_inventories: list[Inventory] = field(default_factory=list)
    usual_loaded: list[Loaded] = field(default_factory=list)
    """With another `load_format`: the same set-up under the default loader."""

    def input(self, name: str) -> PlannedInput:
        return next(planned for planned in self.plan.inputs if planned.name == name)

    def built_by(self, point: str) -> str | None:
        """Return the class, file and line of the engine's module for `point`."""
        return next((aligned.classes[point] for aligned in self.aligned if point in aligned.classes), None)

    def block_of(self, name: str) -> str:
        """Return the block that holds `name`, or `name` itself if it is not inside a block."""
        point = self.plan.point_of(name)
        return (point and point.block) or name

    def phase(self, name: str, position: int) -> Phase:
        return "prefill" if position < len(self.input(name).ids) else "decode"

    def moment(self, name: str, step: int, order: int, position: int, *, cache: bool = False) -> Moment:
        planned = self.input(name)
        prefills = sum(taken.start < len(planned.ids) for taken in self.replay.steps.get(name, ())) or 1
        index = self.plan.inputs.index(planned)
        return Moment(max(0, step - prefills + 1), order, planned.derived, position, not cache, index)


@dataclass(frozen=True, order=True)
class Moment:
    """When a difference shows: by step, then down the model, then along the input."""

    step: int
    """0 for all of prefill, however it was cut into chunks."""
    order: int
    derived: bool
    """The case's own inputs speak first."""
    position: int
    after_cache: bool
    """A layer writes its cache before it gives its output."""
    input: int


@dataclass
class Outcome:
    findings: list[Finding] = field(default_factory=list)
    timed: list[tuple[Moment, Finding]] = field(default_factory=list)
    """Findings of the three stages that are ordered by time."""
    compared: int = 0
    gaps: list[Gap] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    measures: dict[str, Any] = field(default_factory=dict)
