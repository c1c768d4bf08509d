"""Check that the drafter's tensors were loaded in full, and its parameters written.

A fault here changes no token, since the model verifies each draft. It makes the engine slow, which no other stage sees.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import replace

from difftest.checkpoint.layers import numbered
from difftest.findings import Code, Finding, Gap, Stage
from difftest.judge.evidence import Evidence, Outcome
from difftest.trace.capture import Arrival

_SHARED = re.compile(r"(^|\.)(embed_tokens|embeddings|lm_head|shared_head\.head)\.|^t2d$|inv_freq$")
"""What an engine may take from the model, or does not need. If it keeps its own and leaves it unwritten, that shows."""
_NOT_IN_EAGLE = re.compile(r"(model\.)?(layers\.0\.input_layernorm|norm)\.weight")
_LEARNED = re.compile(r"\.(weight|bias)$|^d2t$")
_LISTED = 3


def judge(evidence: Evidence) -> Outcome:
    outcome, wanted = Outcome(), evidence.speculation
    if wanted is None or wanted.method == "ngram" or not evidence.ready:
        return outcome
    ranks = [loaded.arrivals for loaded in evidence.drafters if loaded.arrivals]
    if not ranks:
        if not evidence.capture_crashed:
            outcome.gaps.append(Gap(stage=Stage.WEIGHTS, reason="difftest could not trace the drafter's weights."))
        return outcome
    names = wanted.tensors or [*dict.fromkeys(name for arrivals in ranks for name in arrivals)]
    arrivals = {name: [found[name] for found in ranks if name in found] for name in names}
    used = {name for name in names if any(arrival.parameters for arrival in arrivals[name])}
    # An engine may use only the first of several prediction layers.
    layers = {numbered(name) for name in used}
    idle = {
        place for name in names if (place := numbered(name)) and wanted.method == "mtp" and layers - {None}
    } - layers
    for stack, number in sorted(idle):
        reason = "The engine does not use this prediction layer."
        outcome.gaps.append(Gap(stage=Stage.WEIGHTS, location=f"drafter.{stack}.{number}", reason=reason))
    checked = [name for name in names if numbered(name) not in idle]
    found = [finding for name in checked for finding in _faults(name, arrivals[name], wanted.method)]
    outcome.compared, outcome.findings = len(checked), _grouped([*found, *_unwritten(evidence)])
    return outcome


def _finding(code: Code, name: str, problem: str) -> Finding:
    message = f"The drafter's {name} {problem}"
    return Finding(code=code, at_fault="engine", stage=Stage.WEIGHTS, location=f"drafter.{name}", message=message)


def _faults(name: str, arrivals: list[Arrival], method: str) -> Iterator[Finding]:
    used = [arrival for arrival in arrivals if arrival.parameters]
    if not used:
        no_effect = name.endswith("bias") and any(arrival.zero for arrival in arrivals)
        if not (no_effect or _SHARED.search(name) or (method == "eagle" and _NOT_IN_EAGLE.fullmatch(name))):
            finding = _finding(Code.SKIPPED_TENSOR, name, "is in its checkpoint, and the engine skips it.")
            # With no reference for the drafter, another kind of tensor may be left over from training.
            yield finding if _LEARNED.search(name) else replace(finding, severity="warning", at_fault="unknown")
        return
    read = sum({region: count for arrival in used for region, count in arrival.read.items()}.values())
    if 0 < read < used[0].numel:
        yield _finding(Code.PARTLY_USED_TENSOR, name, f"is used only in part: {read} of {used[0].numel} values.")
    for arrival in [arrival for arrival in used if arrival.cast][:1]:
        yield _finding(Code.LOSSY_CAST, name, f"is stored as {arrival.dtype}, and the engine's copy is {arrival.cast}.")


def _unwritten(evidence: Evidence) -> Iterator[Finding]:
    shares = {name: share for loaded in evidence.drafters for name, share in loaded.unwritten.items()}
    # An engine pads a vocabulary, and fills the padding only where the model's loader does.
    for name, share in ((name, share) for name, share in shares.items() if share == 1 or not _SHARED.search(name)):
        amount = "never written" if share == 1 else f"{share:.0%} unwritten"
        problem = f"is {amount} by the loader, and holds whatever its memory held."
        yield replace(_finding(Code.UNWRITTEN_PARAMETER, name, problem), at_fault="unknown")


def _grouped(findings: list[Finding]) -> list[Finding]:
    """Return one finding for each kind of fault."""
    kinds: dict[tuple[str, str], list[Finding]] = {}
    for finding in findings:
        kinds.setdefault((finding.severity, finding.code), []).append(finding)
    grouped = []
    for first, *others in kinds.values():
        names = ", ".join(str(other.location).removeprefix("drafter.") for other in others[:_LISTED])
        more = f"\nThe same holds for {len(others)} more: {names}{', ...' * (len(others) > _LISTED)}." * bool(others)
        effect = "\nThe output stays right, but fewer drafts are accepted."
        grouped.append(replace(first, message=first.message + more + effect))
    return grouped
