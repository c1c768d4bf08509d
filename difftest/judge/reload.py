"""Judge a live weight update against a cold start on the same checkpoint. docs/reload.md explains the rules."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from difftest.findings import CRASH_CODES, Code, Finding, Gap, Stage
from difftest.judge import rule
from difftest.judge.evidence import Evidence, Outcome
from difftest.judge.weight_faults import Fault, reference_name
from difftest.trace.reload import Difference, Reload, Update

_OF_THE_UPDATE = (Code.SKIPPED_UPDATE, Code.STALE_TENSOR, Code.STALE_PREFIX_CACHE, Code.LOST_IN_SLEEP)
"""The codes that a cold start cannot have."""


def faults(evidence: Evidence) -> Iterator[Fault]:
    """Yield the tensors that are not what a cold start gives, for the weights stage."""
    if (reload := evidence.reload) is None or (update := reload.updated) is None:
        return
    loaded, derived = _split(evidence, update)
    for difference in loaded:
        yield from _of_weight(evidence, reload, difference)
    # What a module derives from a wrong weight is wrong too.
    explained = {_point(evidence, difference) for difference in loaded}
    moved = bool(update.logit_error)
    for difference in (d for d in derived if _point(evidence, d) not in explained):
        where, subject = _point(evidence, difference), _subject(evidence, difference)
        # It may be scratch space, which nothing reads before writing it. Then the logits are those of a cold start.
        if difference.stale:
            problem = "{it} differs between the checkpoints, and the update left it as it was on the first."
            yield Fault(Code.STALE_TENSOR, where, subject, problem, moved and not loaded)
        elif moved and not _wrong_when_cold(evidence, where):
            problem = "After the update, {it} is not what a cold start gives."
            yield Fault(Code.WRONG_UPDATE, where, _lower(subject), problem, False)


def _of_weight(evidence: Evidence, reload: Reload, difference: Difference) -> Iterator[Fault]:
    held = _lower(_subject(evidence, difference))
    state = "still holds the first checkpoint's values" if difference.stale else "is not what a cold start gives"
    # Where the values did not change at all, the equal tensors of a fused weight are not to blame.
    skipped = [tensor for tensor in difference.skipped if tensor not in reload.equal] or difference.skipped
    for tensor in skipped:
        name = next(iter(evidence.plan.parameters.get(tensor, ())), tensor)
        yield Fault(Code.SKIPPED_UPDATE, name, tensor, f"The update did not load {{it}}, and {held} {state}.", True)
    where = reference_name(evidence, difference.name)
    if not skipped and (difference.stale or not _wrong_when_cold(evidence, where)):
        code = Code.SKIPPED_UPDATE if difference.stale else Code.WRONG_UPDATE
        yield Fault(code, where, held, f"After the update, {{it}} {state}.", True)


def judge_weights(evidence: Evidence) -> Outcome:
    """Count what was compared, say what could not show a fault, and judge the tensors after the sleep."""
    outcome = Outcome()
    if (reload := evidence.reload) is None or (update := reload.updated) is None:
        if reload and reload.cold_start_failed:
            reason = f"The update was not tested, since a cold start on {reload.second} fails."
            outcome.gaps.append(Gap(stage=Stage.WEIGHTS, reason=reason))
        return outcome
    slept = ", then put to sleep, woken and updated again" if reload.woken else ""
    outcome.notes.append(f"The engine was updated live to {reload.second}{slept}.")
    outcome.compared = update.compared + (reload.woken.compared if reload.woken else 0)
    outcome.measures = {"reload": {"changed_parameters": reload.changed, "logits_from_cold_start": update.logit_error}}
    if reload.equal:
        reason = (
            f"{len(reload.equal)} of {reload.tensors} tensors, such as {reload.equal[0]}, are equal in both "
            "checkpoints, so they cannot show a skipped update"
        )
        outcome.gaps.append(Gap(stage=Stage.WEIGHTS, reason=reason + (" before the sleep." if reload.woken else ".")))
    if update.logit_error != 0 and not update.differences:
        reason = "The logits are not exactly a cold start's, though every tensor that difftest can see is."
        outcome.gaps.append(Gap(stage=Stage.WEIGHTS, reason=reason))
    if reload.woken:
        outcome.findings += _after_sleep(evidence, update, reload.woken)
        wrong_before = {difference.name for difference in update.differences}
        if not outcome.findings and (lost := sorted({d.name for d in reload.woken.differences} - wrong_before)):
            reason = f"{len(lost)} tensors, such as {lost[0]}, changed in the sleep, and no input's logits show it."
            outcome.gaps.append(Gap(stage=Stage.WEIGHTS, reason=reason))
    return outcome


def _after_sleep(evidence: Evidence, update: Update, woken: Update) -> list[Finding]:
    """Return a finding for what was right before the sleep, and is not after it."""
    wrong_before = {(d.rank, d.name) for d in update.differences}
    loaded, derived = _split(evidence, woken)
    # Memory that comes back undefined does no harm where nothing reads it, as in padding. But both engines
    # undertake to restore each registered buffer.
    moved = bool(woken.logit_error) and not any(fault.certain for fault in faults(evidence))
    lost = [d for d in loaded if d.skipped or moved] or [d for d in derived if moved or d.buffer]
    finding = Finding(code=Code.LOST_IN_SLEEP, at_fault="engine", stage=Stage.WEIGHTS, message="")
    if lost := [d for d in lost if (d.rank, d.name) not in wrong_before]:
        first, parameters = lost[0], evidence.plan.parameters
        where = parameters.get(first.skipped[0], [None])[0] if first.skipped else reference_name(evidence, first.name)
        point = evidence.plan.point_of(where or "")
        lines = [f"After a sleep and an update, {_lower(_subject(evidence, first))} is not what a cold start gives."]
        lines += [f"The update did not load {tensor}." for tensor in first.skipped[:1]]
        lines += [f"The same holds for {len(lost) - 1} more tensors."] * (len(lost) > 1)
        return [replace(finding, location=where, layer=point.layer if point else None, message="\n".join(lines))]
    dtype = evidence.plan.dtype
    limit = rule.TOKEN_ERROR if dtype == "float32" else rule.TOKEN_RATIO * rule.OUTPUT_FLOOR * rule.EPSILON[dtype]
    if moved and (woken.logit_error or 0) > limit:
        message = f"After a sleep and an update to the same weights, the logits are off by {woken.logit_error:.2g}."
        return [replace(finding, message=message)]
    return []


def judge_prefix_cache(evidence: Evidence) -> Outcome:
    outcome = Outcome()
    if (reload := evidence.reload) is None or reload.updated is None:
        return outcome
    if not reload.cached:
        reason = "A stale prefix cache could not show: before the update, a repeated prompt got no hit."
        outcome.gaps.append(Gap(stage=Stage.CACHE, reason=reason))
    states = {"the update": reload.updated, "a sleep": reload.woken}
    outcome.compared = reload.cached * sum(state is not None for state in states.values())
    for event, state in [(event, state) for event, state in states.items() if state and state.hit][:1]:
        message = (
            f"The prefix cache survived {event}.\n"
            f"A prompt was sent before and after it, and the engine took its first {state.hit} tokens from the cache."
        )
        finding = Finding(code=Code.STALE_PREFIX_CACHE, at_fault="engine", stage=Stage.CACHE, message=message)
        outcome.findings.append(finding)
    return outcome


def required(evidence: Evidence, compared: int) -> str | None:
    if (reload := evidence.reload) is None:
        return None
    if reload.updated is None or not reload.updated.compared:
        return "The updated engine could not be compared with a cold start. The gaps say why."
    if not reload.changed:
        return 'The engine\'s weights are the same for "model" and "reload", so an update that does nothing would pass.'
    return None


def needs_cold_run(evidence: Evidence, findings: list[Finding]) -> bool:
    """Return whether there is a finding that a cold start may have too."""
    return bool(evidence.reload and not evidence.reload.cold_start_failed and any(map(_may_be_shared, findings)))


def attributed(evidence: Evidence, findings: list[Finding]) -> list[Finding]:
    """Return the findings, each marked with whether a cold start on the second checkpoint has it too."""
    if (reload := evidence.reload) is None:
        return findings
    cold = findings if reload.cold_start_failed else reload.cold_findings
    shared = {_signature(finding) for finding in cold or ()}

    def marked(finding: Finding) -> Finding:
        if finding.code in _OF_THE_UPDATE or finding.code == Code.WRONG_UPDATE:
            return replace(finding, after_reload=True)
        if cold is None or not _may_be_shared(finding):
            return finding
        if _signature(finding) in shared:
            line, after = f"A cold start on {reload.second} shows this too, so the update is not the cause.", False
        elif (crash := evidence.crash) and reload.updated is None and crash.during != "reload":
            line, after = f"This was before the update. A cold start on {reload.second} does not show it.", False
        else:
            asleep = crash is not None and crash.during == "sleep" and finding.code in CRASH_CODES
            event = "the sleep or the update after it" if asleep else "the update"
            line, after = f"A cold start on {reload.second} does not show this, so it comes from {event}.", True
        return replace(finding, message=f"{finding.message}\n{line}", after_reload=after)

    return [*map(marked, findings)]


def _may_be_shared(finding: Finding) -> bool:
    of_the_engine = finding.stage is not Stage.CHECKPOINT and finding.code not in _OF_THE_UPDATE
    return of_the_engine and finding.severity == "error" and not finding.consequence


def _signature(finding: Finding) -> tuple[str, str | None, str | None]:
    return finding.code, finding.location or finding.key, finding.exception_type


def _split(evidence: Evidence, update: Update) -> tuple[list[Difference], list[Difference]]:
    """Return the differences in the parameters that a cold start loads, and those in other tensors.

    A weight that changed after loading in the cold start is left out, since the update may have put it right.
    """
    intact: dict[tuple[int, str], bool] = {}
    for loaded in evidence.loaded:
        for arrival in (loaded.arrivals or {}).values():
            for key in ((loaded.rank, name) for name in arrival.parameters):
                intact[key] = intact.get(key, True) and not arrival.changed
    kept = [d for d in update.differences if d.stale or intact.get((d.rank, d.name), True)]
    weights = [d for d in kept if d.parameter and (d.rank, d.name) in intact]
    return weights, [d for d in kept if not (d.parameter and (d.rank, d.name) in intact)]


def _wrong_when_cold(evidence: Evidence, location: str | None) -> bool:
    """Return whether a cold start has a finding in this module. Its tensors there are then nothing to go by."""
    plan, cold = evidence.plan, evidence.reload.cold_findings if evidence.reload else None
    point = plan.point_of(location or "")
    return any(f.location == location or (point and plan.point_of(f.location or "") is point) for f in cold or ())


def _point(evidence: Evidence, difference: Difference) -> str | None:
    name = reference_name(evidence, difference.name)
    point = evidence.plan.point_of(name or "")
    return point.name if point else name


def _subject(evidence: Evidence, difference: Difference) -> str:
    rank = f" on {evidence.parallel.name_of(difference.rank)}" if evidence.parallel.ranks > 1 else ""
    return f"The engine's {difference.name}{rank}"


def _lower(subject: str) -> str:
    return subject[0].lower() + subject[1:]
