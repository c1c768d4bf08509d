"""What a search concludes. `Details` is the ``bisect`` key of report.json."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Any, Literal

from difftest.findings import CaseResult, Finding, Phase

FORMAT = 1

Outcome = Literal["good", "bad", "refused", "skipped"]
"""``bad`` shows the finding that is searched for. ``refused`` crashed in another way. ``skipped`` was not tested."""


@dataclass(kw_only=True)
class Fault:
    location: str | None
    """The smallest module that holds it, under its transformers name."""
    part: str
    """What is wrong there, such as ``k_proj``, ``rotary`` or ``expert 3``."""
    within: str | None
    """The module that `difftest run` names."""
    layer: int | None = None
    input: str | None = None
    phase: Phase | None = None
    position: int | None = None
    evidence: list[str] = field(default_factory=list)
    inferred: bool = False
    """Its block diverges as earlier ones do, and was mended as they were, with no look inside."""
    confirmed: bool = False
    proof: str = ""

    def seen_at(self, finding: Finding) -> Fault:
        """Return a copy with the layer, input, phase and position of `finding`."""
        return replace(self, layer=finding.layer, input=finding.input, phase=finding.phase, position=finding.position)


@dataclass(kw_only=True)
class Shrunk:
    input: str
    """The one that it was cut from."""
    tokens_before: int
    token_ids: list[int]
    completion_ids: list[int]


@dataclass(kw_only=True)
class Arguments:
    good: str
    bad: str
    differences: list[str]
    cause: list[str]
    """Applied to the good set-up, these give the finding. Without any one of them it goes away."""


@dataclass(kw_only=True)
class Releases:
    good: str
    bad: str
    outcomes: dict[str, Outcome]
    first_bad: list[str]
    """More than one where releases could not be tested: the first bad one is among them."""


@dataclass(kw_only=True)
class Probe:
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
    """Whether repro.yaml was run and gave the finding. None if it was not run."""
    arguments: Arguments | None = None
    releases: Releases | None = None
    notes: list[str] = field(default_factory=list)
    probes: list[Probe] = field(default_factory=list)
    starts: int = 0
    trace_bytes: int = 0
    """These two count the work of finding and proving the faults."""


@dataclass(kw_only=True)
class Answer:
    result: CaseResult
    details: Details
    repro: dict[str, Any] | None = None
    """A case file's content."""
