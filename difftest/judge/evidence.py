"""The judge's input, and the output of each stage."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from difftest.case import Tolerance
from difftest.findings import Finding, Gap, Phase
from difftest.trace.capture import Aligned, Crash, Inventory, Loaded, Processed, Ready
from difftest.trace.changes import Change, ChangedReplay, UnreadKey
from difftest.trace.effort import EFFORTS
from difftest.trace.lora import LoadedAdapters, SwappedReplay
from difftest.trace.parallel import Parallel
from difftest.trace.plan import Plan, PlannedInput
from difftest.trace.reload import Reload
from difftest.trace.replay import Replay, Served
from difftest.trace.rollouts import Rollouts
from difftest.trace.sampling import Outputs
from difftest.trace.server import ServerExchange
from difftest.trace.speculation import Speculation


@dataclass(kw_only=True)
class Evidence:
    """Everything that was recorded about one engine on one case and dtype."""

    plan: Plan
    version: str | None = None
    has_args: bool = False
    options: list[str] | None = None
    """The names of the setup's `args`, and of the engine's variables that are set."""
    parallel: Parallel = field(default_factory=Parallel)
    config: dict[str, Any] = field(default_factory=dict)
    checkpoint: list[Finding] = field(default_factory=list)
    loaded: list[Loaded] = field(default_factory=list)
    speculation: Speculation | None = None
    drafters: list[Loaded] = field(default_factory=list)
    ready: list[Ready] = field(default_factory=list)
    aligned: list[Aligned] = field(default_factory=list)
    processed: Processed = field(default_factory=Processed)
    crash: Crash | None = None
    replay: Replay = field(default_factory=Replay)
    misaligned: list[str] = field(default_factory=list)
    """Each ``point|side`` that turned out to have a different meaning in the engine than in the reference."""
    tolerance: Tolerance | None = None
    served: Served | None = None
    outputs: Outputs | None = None
    rollouts: Rollouts | None = None
    server: ServerExchange | None = None
    """The requests to the server of a `command` or a `url`, and its replies."""
    greedy_requests: list[str] = field(default_factory=list)
    """The output stage's requests whose replies do not depend on chance."""
    unreadable: str | None = None
    """Why the engine could not be captured, if only the served run is available."""
    peer_ids: dict[str, list[int]] = field(default_factory=dict)
    """The reference engine's token ids for each input, if another engine is the reference."""
    inventories: list[Inventory] = field(default_factory=list)
    usual_inventories: list[Inventory] = field(default_factory=list)
    usual_loaded: list[Loaded] = field(default_factory=list)
    """The same setup's load under the default loader, if the setup has another `load_format`."""
    loaded_adapters: list[LoadedAdapters] = field(default_factory=list)
    swapped: list[SwappedReplay] = field(default_factory=list)
    """Replays of a few inputs with another LoRA adapter than their own."""
    reload: Reload | None = None
    unread_keys: list[UnreadKey] = field(default_factory=list)
    unused: list[str] = field(default_factory=list)
    """The parts that the engine is shown to leave out. See `judge.unused`."""
    changed: ChangedReplay | None = None
    """The replay with the engine's wrong settings and weights. None if it has none, or if that was not tried."""

    @property
    def capture_crashed(self) -> bool:
        """Whether a crash cut the capture short. One in the output stage or in the served run leaves it complete."""
        crash = self.crash
        return crash is not None and not crash.after_capture and not (self.served and self.served.crash == crash)

    def input(self, name: str) -> PlannedInput:
        return next(planned for planned in self.plan.inputs if planned.name == name)

    def inputs_on(self, replica: int) -> set[str]:
        """Return the inputs that a replica of an engine with several ranks ran."""
        return {name for name, ranks in self.replay.ran_on.items() if self.parallel.place(ranks[0]).replica == replica}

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
        """Return the sort key of a difference at this step, module order and position of input `name`."""
        planned = self.input(name)
        prefills = sum(taken.start < len(planned.ids) for taken in self.replay.steps.get(name, ())) or 1
        index = self.plan.inputs.index(planned)
        effort = EFFORTS.index(planned.effort)
        return Moment(max(0, step - prefills + 1), order, planned.derived, position, not cache, index, effort=effort)


@dataclass(frozen=True, order=True)
class Moment:
    """The time at which a difference appears. It sorts by step, then by module order, then by position."""

    effort: int = field(default=0, kw_only=True)
    """The index of the input's effort. It sorts first, so that a wider workload keeps the first divergence."""
    step: int
    """The decode step, from 1. All of prefill is step 0, however it was chunked."""
    order: int
    derived: bool
    """Whether difftest added the input. The case's inputs sort first."""
    position: int
    after_cache: bool
    """False for a cache write, which sorts first because a layer writes its cache before it returns its output."""
    input: int


@dataclass(frozen=True, kw_only=True)
class Cause:
    """A wrong setting or weight, as a possible explanation of differences in values."""

    name: str
    """Its name in messages, after "the engine's"."""
    location: str | None
    """The point that it is in."""
    reaches: Callable[[Finding], bool]
    """Whether it could explain a finding, going by the finding's place alone."""
    change: Change | None = None
    """How to give it to the reference, if that is known."""
    parameter: str | None = None
    """The reference's name for it, if it is a weight."""


@dataclass
class Outcome:
    """The result of one check."""

    findings: list[Finding] = field(default_factory=list)
    timed: list[tuple[Moment, Finding]] = field(default_factory=list)
    """The findings of the activations, cache and logits stages, which are ordered by `Moment`."""
    causes: list[Cause] = field(default_factory=list)
    compared: int = 0
    gaps: list[Gap] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    measures: dict[str, Any] = field(default_factory=dict)
