"""Did it start, and run? If not: the root exception, its frame, and what was in hand."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator

from difftest.findings import Finding, Stage
from difftest.judge.evidence import Evidence
from difftest.trace.capture import Crash

_STAGES = {"load": Stage.LOAD, "processor": Stage.PROCESSOR, "run": Stage.ACTIVATIONS}
_MAX_SHAPES = 8


def crash_finding(evidence: Evidence, crash: Crash) -> Finding:
    location = _location(evidence, crash)
    point = evidence.plan.point_of(location or "")
    bad_files = any(finding.severity == "error" for finding in evidence.checkpoint)
    return Finding(
        code={"raised": "exception"}.get(crash.kind, crash.kind),
        at_fault="checkpoint" if bad_files else "engine" if evidence.plan.reference else "unknown",
        stage=_STAGES[crash.during],
        location=location,
        layer=point.layer if point else _layer_in(crash.module or crash.tensor or ""),
        phase=crash.phase,
        input=crash.input,
        position=crash.position,
        message="\n".join(_facts(evidence, crash, bad_files)),
    )


def _facts(evidence: Evidence, crash: Crash, bad_files: bool) -> Iterator[str]:
    yield crash.exception
    if crash.raised_as:
        yield f"It surfaced as {crash.raised_as}"
    if crash.frame:
        called = f", called from {crash.engine_frame}" if crash.engine_frame else ""
        yield f"{'Stuck' if crash.kind == 'hung' else 'Raised'} in {crash.frame}{called}"
    if crash.source:
        yield f"Statement: {crash.source}"
    if crash.module:
        yield f"Module in hand: {crash.module} ({crash.module_class})"
    if crash.tensor:
        yield f"Tensor being loaded: {crash.tensor}"
    if crash.shapes:
        yield "Shapes: " + ", ".join(f"{name} {shape}" for name, shape in [*crash.shapes.items()][-_MAX_SHAPES:])
    if crash.phase:
        yield f'It happened in {crash.phase}, in a step that began with input "{crash.input}" at position {crash.position}.'
    if evidence.plan.reference and not bad_files:
        yield "transformers loads and runs this checkpoint, so the engine is at fault."


def _location(evidence: Evidence, crash: Crash) -> str | None:
    """In transformers' names, by the weights that the engine's module holds, or else by the point around it."""
    plan = evidence.plan
    if crash.tensor:
        return next(iter(plan.parameters.get(crash.tensor, ())), crash.tensor)
    names = [name for tensor in crash.module_tensors for name in plan.parameters.get(tensor, ())]
    if names:
        return ".".join(os.path.commonprefix([name.split(".")[:-1] for name in names])) or None
    module = crash.module or ""
    holders = [
        (name, point)
        for a in evidence.aligned
        for point, name in a.modules.items()
        if f"{module}.".startswith(f"{name}.")
    ]
    if holders:
        return max(holders, key=lambda holder: len(holder[0]))[1]
    point = plan.point_of(module)
    return point.name if point else None


def _layer_in(name: str) -> int | None:
    number = re.search(r"\.(\d+)\.", f"{name}.")
    return int(number[1]) if number else None
