"""Turn a crash into a finding: the root exception, its frame, and the module or tensor being loaded or run."""

from __future__ import annotations

import posixpath
import re
from collections.abc import Iterator

from difftest.findings import Code, Finding, Party, Stage
from difftest.judge.evidence import Evidence
from difftest.trace.capture import Crash
from difftest.trace.plan import within

_STAGES = {"load": Stage.LOAD, "processor": Stage.PROCESSOR, "run": Stage.ACTIVATIONS, "output": Stage.OUTPUT}
_STAGES |= dict.fromkeys(("reload", "sleep"), Stage.WEIGHTS)
_VERBS = {"hung": "Stuck", "killed": "Died"}
_MAX_SHAPES, _MAX_SIGNATURE = 8, 120


def crash_finding(evidence: Evidence, crash: Crash) -> Finding:
    location = _location(evidence, crash)
    point = evidence.plan.point_of(location or "")
    at_fault, why = _blame(evidence, crash)
    return Finding(
        code=Code.EXCEPTION if crash.kind == "raised" else Code(crash.kind),
        at_fault=at_fault,
        stage=_STAGES[crash.during],
        location=location,
        layer=point.layer if point else _layer_in(crash.module or crash.tensor or ""),
        phase=crash.phase,
        input=crash.input,
        position=crash.position,
        exception_type=crash.exception_type,
        signature=_signature(crash),
        quotes_input=crash.phase is not None,
        message="\n".join(filter(None, [*_facts(crash), why])),
    )


def _signature(crash: Crash) -> str | None:
    """Return what is the same each time that this crash happens, on any machine. A hang can stop on any line."""
    function = f"in {crash.frame.partition(',')[0]}" if crash.frame and crash.kind != "hung" else ""
    # A list or a set of names may come in any order, and is cut short.
    text = re.split(r"[\n\[{]", crash.exception)[0] if crash.kind == "raised" else ""
    text = re.sub(r"0x[0-9a-fA-F]+|\b[0-9a-f]{8,}\b|\d+", "N", re.sub(r"(?<!\w)/\S+", "PATH", text))
    return " ".join(filter(None, (text[:_MAX_SIGNATURE].strip(), function))) or None


def _blame(evidence: Evidence, crash: Crash) -> tuple[Party, str | None]:
    """Return who is at fault, and a sentence that says why, if there is one."""
    if any(finding.severity == "error" for finding in evidence.checkpoint):
        return "unknown" if crash.after_capture else "checkpoint", None
    if crash.cause == "substitute":
        return "unknown", "That is difftest's substitute for a GPU kernel. Either it is wrong, or what it was given is."
    if not evidence.plan.reference:
        return "unknown", None
    if crash.kind == "killed" and crash.frame is None:
        return "unknown", "transformers loads and runs this checkpoint. Something outside may have ended the engine."
    if crash.kind == "hung":
        return "unknown", "It made no progress after its timeout either. If it only waits that long, raise timeout."
    unless = ", unless the setup's args are" if evidence.has_args else ""
    return "engine", f"transformers loads and runs this checkpoint, so the engine is at fault{unless}."


def _facts(crash: Crash) -> Iterator[str]:
    yield crash.exception
    if crash.raised_as:
        yield f"It surfaced as {crash.raised_as}"
    if crash.frame:
        called = f", called from {crash.engine_frame}" if crash.engine_frame else ""
        yield f"{_VERBS.get(crash.kind, 'Raised')} in {crash.frame}{called}"
    if crash.source:
        yield f"Statement: {crash.source}"
    if crash.module:
        yield f"Current module: {crash.module} ({crash.module_class})"
    if crash.tensor:
        yield f"Tensor being loaded: {crash.tensor}"
    if crash.shapes:
        yield "Shapes: " + ", ".join(f"{name} {shape}" for name, shape in [*crash.shapes.items()][-_MAX_SHAPES:])
    if crash.phase:
        began = f'input "{crash.input}" at position {crash.position}'
        yield f"It happened in {crash.phase}, in a step that began with {began}."


def _location(evidence: Evidence, crash: Crash) -> str | None:
    """Return the crash's location under its transformers name.

    The location comes from the tensor being loaded, or else the weights of the engine's module, or else the point that
    contains the module.
    """
    plan = evidence.plan
    if crash.tensor:
        return next(iter(plan.parameters.get(crash.tensor, ())), crash.tensor)
    names = [name for tensor in crash.module_tensors for name in plan.parameters.get(tensor, ())]
    if names:
        return (
            posixpath.commonpath([name.rpartition(".")[0].replace(".", "/") for name in names]).replace("/", ".")
            or None
        )
    module = crash.module or ""
    holders = [(name, point) for a in evidence.aligned for point, name in a.modules.items() if within(module, name)]
    if holders:
        return max(holders, key=lambda holder: len(holder[0]))[1]
    if any(name.rpartition(".")[0] == module for found in plan.parameters.values() for name in found):
        return module
    point = plan.point_of(module)
    return point.name if point else None


def _layer_in(name: str) -> int | None:
    number = re.search(r"\.(\d+)\.", f"{name}.")
    return int(number[1]) if number else None
