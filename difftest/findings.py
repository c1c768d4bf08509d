"""What a run concludes: findings, gaps in coverage and verdicts. ``report.json`` is these, as JSON."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any, Literal

from difftest.errors import ExitCode


class Stage(StrEnum):
    CHECKPOINT = "checkpoint"
    PROCESSOR = "processor"
    LOAD = "load"
    SETTINGS = "settings"
    WEIGHTS = "weights"
    ACTIVATIONS = "activations"
    CACHE = "cache"
    LOGITS = "logits"


class Verdict(StrEnum):
    MATCH = "match"
    EXPECTED = "expected"
    SKIPPED = "skipped"
    DIVERGED = "diverged"
    CRASHED = "crashed"
    ERROR = "error"


Severity = Literal["error", "warning"]
Party = Literal["engine", "reference", "checkpoint", "unknown"]
Phase = Literal["prefill", "decode"]


@dataclass(frozen=True, kw_only=True)
class Finding:
    code: str
    """A short, stable name for the kind of fault, such as ``missing-tensor``."""
    severity: Severity = "error"
    at_fault: Party = "unknown"
    stage: Stage
    location: str | None = None
    """A module or tensor, under its transformers name."""
    layer: int | None = None
    file: str | None = None
    key: str | None = None
    """With ``file``, the place in the checkpoint's files: ``config.json``, ``text_config.head_dim``."""
    phase: Phase | None = None
    input: str | None = None
    position: int | None = None
    message: str
    """Whole sentences, one fact a line: what is wrong, the evidence, the fix."""
    consequence: bool = False
    """An earlier finding accounts for this one."""


@dataclass(frozen=True, kw_only=True)
class Gap:
    """Something that was not compared, and why."""

    stage: Stage
    location: str | None = None
    reason: str


@dataclass(kw_only=True)
class EngineResult:
    name: str
    """The name that the case gives this set-up."""
    engine: str
    version: str | None = None
    device: str | None = None
    attention_backend: str | None = None
    implementation: str | None = None
    """``native``, or ``transformers`` where the engine ran transformers' own modules."""
    model_class: str | None = None
    model_file: str | None = None
    substitutes: list[str] = field(default_factory=list)
    verdict: Verdict
    reason: str | None = None
    """Why the verdict is ``error``, ``skipped`` or ``expected``, or why an ``expect`` was not met."""
    findings: list[Finding] = field(default_factory=list)
    """In causal order."""
    coverage: dict[str, int] = field(default_factory=dict)
    """How many things each stage compared."""
    gaps: list[Gap] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    """Facts that are neither a fault nor a gap, such as routing flips that were excused."""
    measures: dict[str, Any] = field(default_factory=dict)
    """Figures behind the verdict, such as how close the worst clean point came to its limit."""
    log: str | None = None
    seconds: float | None = None
    reused: str | None = None
    """When its trace was captured, if an earlier run did that."""

    @property
    def first_divergence(self) -> Finding | None:
        return next((finding for finding in self.findings if finding.severity == "error"), None)


@dataclass(kw_only=True)
class CaseResult:
    """One case in one dtype."""

    id: str
    name: str
    model: str
    dtype: str | None
    reference: str | None = None
    """What the engines were held against, such as ``transformers 5.25.1``; None if nothing could serve."""
    revision: str | None = None
    """The hub commit that the model resolved to."""
    tolerance: dict[str, float] | None = None
    notes: list[str] = field(default_factory=list)
    engines: list[EngineResult] = field(default_factory=list)


def exit_code(results: Iterable[CaseResult]) -> ExitCode:
    """A divergence outranks "could not test", and a run that compared nothing is never a pass."""
    cases = list(results)
    verdicts = {engine.verdict for case in cases for engine in case.engines}
    if verdicts & {Verdict.DIVERGED, Verdict.CRASHED}:
        return ExitCode.DIVERGED
    if Verdict.ERROR in verdicts or verdicts <= {Verdict.SKIPPED} or not all(case.engines for case in cases):
        return ExitCode.COULD_NOT_TEST
    return ExitCode.OK
