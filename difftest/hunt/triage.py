"""Decide whose a hit is, where its source lies, and which earlier hit it is the same bug as."""

from __future__ import annotations

import hashlib
import re

from difftest.findings import Code, Finding, Stage
from difftest.hunt.trials import Judged, Reply
from difftest.judge import Evidence
from difftest.trace.capture import Crash
from difftest.trace.hunt import Variation
from difftest.trace.settings import Setting

_SAYS_NO = re.compile(r"support|implement", re.I)
_MODEL_FILE = re.compile(r"^(?!transformers/).*/models/(?!utils\.py)")
_ROTARY = "rope scaling"
LOCAL_PATH = re.compile(r"\s*See /\S+|(?<![\w.:/<])/(?:\S+/site-packages/|(?:[^\s/]+/)+)")


def bug_id(engine: str, source: str, variation: Variation, *, silent: bool) -> str:
    """Return an id that is the same for every type that runs the same code. It leaves out the line, which moves."""
    in_any_model = variation.args and not variation.config  # an argument selects code that all models share
    parts = (engine, "" if in_any_model else source.partition(":")[0], variation.cause, str(silent))
    return f"{engine}-{hashlib.sha256('|'.join(parts).encode()).hexdigest()[:8]}"


def candidates(reply: Reply) -> list[str]:
    """Return the sources that are known without hooks. A hit needs no placing if one of them has its cause already."""
    # Of several rotary classes, such as a text model's and a tower's, only the hooks can say which is at fault.
    return [reply.model_file or "", *map(_place, reply.rotary if len(reply.rotary) == 1 else ())]


def is_ours(crash: Crash) -> bool:
    """Return whether a crash comes from difftest or the machine, or could."""
    return crash.kind in ("could-not-test", "hung") or crash.cause is not None


def is_about_weights(crash: Crash) -> bool:
    function = (crash.frame or "").partition(",")[0]
    return crash.tensor is not None or bool(re.search(r"weight|load", function, re.I))


def is_refusal(crash: Crash) -> bool:
    """Return whether the engine declined the config with a check of its own, as opposed to failing on it."""
    if is_about_weights(crash) or not (crash.deliberate or crash.exception_type == "ValidationError"):
        return False
    if crash.during != "load":
        # An engine that has started and then fails an assertion has crashed, whatever the message says.
        kind, _, message = crash.exception.partition(":")
        return kind != "AssertionError" and bool(_SAYS_NO.search(message))
    return crash.exception != "AssertionError" or "config" in (crash.source or "")


def described(crash: Crash) -> str:
    frame = crash.engine_frame or crash.frame
    return crash.exception.partition("\n")[0][:200] + (f" ({frame})" if frame else "")


def faults(judged: Judged) -> list[Finding]:
    """Return the findings about the model's code. Those about tokens and pixels may come from the tiny processor."""
    errors = (found for found in judged.result.findings if found.severity == "error" and not found.consequence)
    return [found for found in errors if found.stage not in (Stage.CHECKPOINT, Stage.PROCESSOR, Stage.OUTPUT)]


def signature(finding: Finding) -> str:
    """Return what a finding has in common with the same one in another layer or another variation."""
    return f"{finding.code} {role(finding.location)}"


def role(location: str | None) -> str:
    return re.sub(r"\.\d+\b", ".*", location or "")


def crash_source(reply: Reply, cause: str) -> str:
    """Return the model's own line that failed, or else the model's file."""
    assert reply.crash is not None
    places = [_place(frame) for frame in (reply.crash.frame, reply.crash.engine_frame) if frame]
    if own := next(filter(_MODEL_FILE.search, places), None):
        return own
    if reply.model_file and not cause.startswith(_ROTARY):
        return reply.model_file
    return places[-1] if places else ""


def source_of(finding: Finding, judged: Judged, cause: str) -> str:
    """Return the line of the engine's class that holds the fault, or else the model's file."""
    evidence, model_file = judged.evidence, judged.result.model_file or ""
    assert evidence is not None
    in_rotation = finding.code in (Setting.ROTARY, Code.CACHE_KEY)  # a table that is not read shows in the keys
    if in_rotation and cause.startswith(f"{_ROTARY}/") and (scaled := _rotary(evidence, finding)):
        return _place(scaled)  # the model passed the simplest scaling on, so it is not at fault
    point = evidence.plan.point_of(finding.location or "")
    classes = [
        finding.built_by,
        *(evidence.built_by(name) for name in ((point.name, point.block) if point else ()) if name),
    ]
    return next(filter(_MODEL_FILE.search, map(_place, filter(None, classes))), model_file)


def _rotary(evidence: Evidence, finding: Finding) -> str | None:
    return next((aligned.rotary.get(finding.location or "") for aligned in evidence.aligned), None)


def _place(described: str) -> str:
    """Return the file and line from ``Name, file:line``."""
    return described.rpartition(", ")[2]
