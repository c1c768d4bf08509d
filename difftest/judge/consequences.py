"""Decide which differences in values are consequences of an earlier finding.

A wrong setting or weight could explain any difference in its module, and so hide a second fault there. The capture is
therefore replayed again, by a reference that has the same setting or weight. A difference that goes away is a
consequence, and what remains is a cause of its own. Where the reference cannot be changed like that, a difference
counts as a consequence if the cause can reach it, and a gap says that this was not verified.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from difftest.findings import Code, Finding, Gap, Stage
from difftest.judge import parallel, rule
from difftest.judge.evidence import Cause, Evidence, Moment
from difftest.trace.changes import ChangedReplay
from difftest.trace.replay import Replay, Routing, Series

Timed = list[tuple[Moment, Finding]]

_OF_THE_RUN = (Code.TOLERANCE, Code.VOCABULARY, Code.SERVED)
"""The codes that no difference in one module's values explains."""
_NOT_REPLAYED = (*_OF_THE_RUN, Code.CACHE_SHAPE, Code.CACHE_SCALE, Code.UNASKED_QUANTISATION)
"""The codes of findings that do not come from a series, so that a second replay says nothing about them."""
_ROW_CACHES = (Code.CACHE_KEY, Code.CACHE_VALUE, Code.CACHE_LATENT, Code.CACHE_CROSS_KEY, Code.CACHE_CROSS_VALUE)


@dataclass(frozen=True)
class _Difference:
    when: Moment
    finding: Finding
    explained: Literal["verified", "possibly", "no"]


def differences_from(first: Replay, second: Replay) -> tuple[list[Series], list[Routing]]:
    """Return the series and routings of `second` that `first` has with other results, on the same rows."""
    before, series = _grouped(first.series), []
    for key, group in _grouped(second.series).items():
        old = before.get(key, [])
        if [s.positions for s in old] == [s.positions for s in group] and old != group:
            series += group
    return series, [routing for routing in second.routings if routing not in first.routings]


def after_changes(evidence: Evidence, changed: ChangedReplay) -> Evidence:
    """Return the evidence with the results of the second replay in place of the first's."""
    # A fault on one replica is given to the reference for all, which must not count against those that agreed.
    spared = parallel.agreeing(evidence)
    groups = {k: iter(group) for k, group in _grouped(changed.series).items() if (k[0], group[0].point) not in spared}
    routings = {(r.input, r.point): r for r in changed.routings if (r.input, r.point) not in spared}
    replay = replace(
        evidence.replay,
        series=[next(groups.get((s.input, s.key), iter(())), s) for s in evidence.replay.series],
        routings=[routings.get((r.input, r.point), r) for r in evidence.replay.routings],
    )
    return replace(evidence, replay=replay)


def _grouped(series: Iterable[Series]) -> dict[tuple[str, str], list[Series]]:
    """Group by input and tensor. A tensor has several series if its module is called again, or one for each rank."""
    groups = defaultdict(list)
    for item in series:
        groups[item.input, item.key].append(item)
    return groups


def mark(
    evidence: Evidence, observed: Timed, causes: Sequence[Cause], remaining: Timed
) -> tuple[list[Finding], list[Gap]]:
    """Return the findings of `observed` in order, with the consequences marked, and the gaps for unverified ones.

    `remaining` holds the findings of the second replay, if there was one.
    """
    changed = evidence.changed
    reproduced = [c for c in causes if changed and c.change and c.change.id in changed.reproduced]
    others = [cause for cause in causes if cause not in reproduced]
    differences: list[_Difference] = []
    unverified: dict[str, list[str]] = defaultdict(list)
    for when, finding in observed:
        given = [cause for cause in reproduced if cause.location == finding.location or cause.reaches(finding)]
        if finding.code in _NOT_REPLAYED:
            differences.append(_Difference(when, finding, "possibly" if _reaching(causes, finding) else "no"))
            continue
        if given and (when, finding) not in remaining:
            rest = next((item for item in remaining if _same_tensor(item[1], finding)), None)
            if rest is None or any(_is_rounding(evidence, cause, finding) for cause in given):
                differences.append(_Difference(when, finding, "verified"))
                continue
            names = " and ".join(dict.fromkeys(cause.name for cause in given))
            line = f"This is what remains when the reference is given the engine's {names}."
            when, finding = rest[0], replace(rest[1], message=f"{rest[1].message}\n{line}")
        possible = _reaching(others, finding)
        for cause in possible[:1] if changed else ():
            unverified[cause.name].append(finding.location or "")
        differences.append(_Difference(when, finding, "possibly" if possible else "no"))
    differences.sort(key=lambda difference: difference.when)
    gaps = [_unverified_gap(name, [*dict.fromkeys(modules)]) for name, modules in unverified.items()]
    return _among_themselves(differences, whole_model=evidence.plan.reference is None), gaps


def _reaching(causes: Iterable[Cause], finding: Finding) -> list[Cause]:
    return [cause for cause in causes if cause.reaches(finding)]


def _same_tensor(first: Finding, second: Finding) -> bool:
    return (first.stage, first.code, first.location) == (second.stage, second.code, second.location)


def _is_rounding(evidence: Evidence, cause: Cause, finding: Finding) -> bool:
    """Return whether `cause` is a parameter in a narrow dtype, and what remains in its module is that dtype's rounding.

    The engine may also compute with such a parameter in that dtype, which the reference does not.
    """
    change = cause.change
    if not (change and change.kind == "round" and change.value in rule.EPSILON and evidence.changed):
        return False
    dtype = rule.coarser(evidence.plan.dtype, change.value)
    series = [s for s in evidence.changed.series if s.point == finding.location]
    return bool(series) and all(rule.score(s, dtype).first is None for s in series)


def _unverified_gap(name: str, modules: list[str]) -> Gap:
    more = f" and {len(modules) - 1} more" if len(modules) > 1 else ""
    reason = (
        f"The reference could not be given the engine's {name}. The differences in {modules[0]}{more} "
        "are taken as its consequences, and could hide another fault there."
    )
    return Gap(stage=Stage.ACTIVATIONS, reason=reason)


def _among_themselves(differences: list[_Difference], *, whole_model: bool) -> list[Finding]:
    """Return the findings, each marked as a consequence if a cause or an earlier difference explains it.

    The replay isolates each module, so findings in different modules have different causes. The exceptions are a NaN,
    which is not inserted into the replay, and a run with no replay at all (`whole_model`).
    """
    marked: list[Finding] = []
    unresolved: list[Finding] = []
    for difference in differences:
        finding = difference.finding
        spread = finding.code == Code.NOT_FINITE and any(earlier.code == Code.NOT_FINITE for earlier in marked)
        if spread and finding.stage is not Stage.LOGITS:
            continue
        follows = spread or (whole_model and bool(marked)) or any(_leads_to(e, finding) for e in unresolved)
        marked.append(replace(finding, consequence=follows or difference.explained != "no"))
        if difference.explained != "verified" and finding.severity == "error":
            unresolved.append(finding)
    return marked


def _leads_to(earlier: Finding, later: Finding) -> bool:
    """Return whether `earlier` can explain `later`, another kind of difference in the same module."""
    if earlier.location != later.location or _same_tensor(earlier, later) or later.code in _OF_THE_RUN:
        return False
    if later.code == Code.NOT_FINITE:  # values that are wrong and finite do not explain a NaN
        return earlier.code == Code.CACHE_SHAPE
    # A module writes its keys and values before it computes its output.
    return not (earlier.code == Code.OUTPUT and later.code in _ROW_CACHES)
