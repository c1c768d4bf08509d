"""The results of a search. `Details` is the ``bisect`` key of report.json."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Any, Literal

from difftest.case import Case
from difftest.findings import CaseResult, Finding, Phase

FORMAT = 1

Outcome = Literal["good", "bad", "refused", "skipped"]
"""``bad`` has the target finding. ``refused`` crashed in another way. ``skipped`` could not be tested."""


@dataclass(kw_only=True)
class Fault:
    location: str | None
    """The smallest module that contains the fault, under its transformers name."""
    part: str
    """The faulty operation, such as ``k_proj``, ``rotary`` or ``expert 3``."""
    within: str | None
    """The module that `difftest run` names."""
    layer: int | None = None
    input: str | None = None
    phase: Phase | None = None
    position: int | None = None
    evidence: list[str] = field(default_factory=list)
    inferred: bool = False
    """Whether the fault was inferred from earlier blocks and confirmed by intervention, without tracing its block."""
    confirmed: bool = False
    proof: str = ""

    def seen_at(self, finding: Finding) -> Fault:
        """Return a copy with the layer, input, phase and position of `finding`."""
        return replace(self, layer=finding.layer, input=finding.input, phase=finding.phase, position=finding.position)


@dataclass(kw_only=True)
class Shrunk:
    """The shortest input found that still shows the first fault."""

    input: str
    """The name of the original input."""
    tokens_before: int
    token_ids: list[int]
    completion_ids: list[int]


@dataclass(kw_only=True)
class Arguments:
    good: str
    bad: str
    differences: list[str]
    cause: list[str]
    """The differences that give the finding when applied to the good setup. None of them can be dropped."""


@dataclass(kw_only=True)
class Releases:
    good: str
    bad: str
    outcomes: dict[str, Outcome]
    first_bad: list[str]
    """The candidates for the first bad release. There are several if some releases could not be tested."""


@dataclass(kw_only=True)
class Probe:
    """One experiment of a search and its result, as shown to the user."""

    asked: str
    result: str
    resumed: bool = False


@dataclass(kw_only=True)
class Details:
    format: int = FORMAT
    over: str
    faults: list[Fault] = field(default_factory=list)
    shrunk: Shrunk | None = None
    reproduced: bool | None = None
    """Whether running repro.yaml gave the finding. None if it was not run."""
    arguments: Arguments | None = None
    releases: Releases | None = None
    notes: list[str] = field(default_factory=list)
    probes: list[Probe] = field(default_factory=list)
    starts: int = 0
    trace_bytes: int = 0
    """Bytes of traces written. Like `starts` (engine starts), it covers only locating and confirming the faults."""


@dataclass(kw_only=True)
class Answer:
    result: CaseResult
    details: Details
    repro: dict[str, Any] | None = None
    """The content of repro.yaml."""
    case: Case | None = None
    """The case that repro.yaml describes. Its only setup is the faulty one."""
