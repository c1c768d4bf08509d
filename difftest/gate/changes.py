"""List the changes since the baseline, each with its level. docs/gate.md has the table."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from difftest.errors import ExitCode
from difftest.findings import CaseResult, Code, EngineResult, Stage, Verdict
from difftest.gate import growth, scope
from difftest.gate.baseline import Baseline, Cause, Entry
from difftest.gate.entries import causes_of, entries_of
from difftest.report.results import Change, Level
from difftest.report.wording import lines_of


class _Remark(NamedTuple):
    level: Level
    code: str
    message: str
    about: Cause | None = None
    """The new cause whose finding is shown as evidence."""
    details: Sequence[str] = ()


SCHEDULING_SLACK = 0.1
"""The share by which the counts of the `scope.SCHEDULED` stages may fall, since they vary with batching.

The counts of `inputs`, `tokens` and `tensors` do not vary.
"""
GROWTH, LEAST_MARGIN = 2.0, 0.2
"""Error has grown if it is this many times the baseline's, and at least this share of its limit."""
_LISTED = 3
_REUSED = "Judged from a stored trace, and not run again. For a release, run with --no-cache or --difftest-no-cache."
_OLD_FORMAT = "The baseline has neither the model nor the sizes of known errors. To gate those too, run with --update."
_ORDER: tuple[Level, ...] = ("failure", "error", "warning", "note")


def compare(baseline: Baseline, results: Sequence[CaseResult]) -> list[Change]:
    """Return the changes from `baseline` to `results`, most severe first."""
    entries = entries_of(results)
    engines = {(case.id, engine.name): engine for case in results for engine in case.engines}
    changes = [
        Change(remark.level, remark.code, *key, remark.message, _evidence(remark, engines.get(key)))
        for key in sorted(baseline.keys() | entries.keys())
        for remark in _remarks(baseline.get(key), entries.get(key), engines.get(key))
    ]
    changes += [
        Change("note", "reused", case.id, engine.name, _REUSED)
        for case in results
        for engine in case.engines
        if engine.reused
    ]
    return sorted(changes, key=lambda change: _ORDER.index(change.level))


def still_there(baseline: Baseline, results: Sequence[CaseResult]) -> list[Change]:
    """Return one note for each entry that still has causes which the baseline lists."""
    return [
        Change("note", "known", *key, f"{_listed(known)}.")
        for key, new in sorted(entries_of(results).items())
        if key in baseline and (known := [cause for cause in _causes(new) if _counterpart(cause, baseline[key])])
    ]


def accepted(changes: Iterable[Change]) -> list[Change]:
    """Downgrade failures to warnings, for changes that have just been recorded in the baseline."""
    return [replace(change, level="warning") if change.level == "failure" else change for change in changes]


def exit_code(changes: Iterable[Change], results: Iterable[CaseResult], *, empty_shard: bool = False) -> ExitCode:
    levels = {change.level for change in changes}
    if "failure" in levels:
        return ExitCode.DIVERGED
    if "error" in levels or not (empty_shard or any(entry.ran for entry in entries_of(results).values())):
        return ExitCode.COULD_NOT_TEST
    return ExitCode.OK


def _evidence(remark: _Remark, engine: EngineResult | None) -> list[str]:
    findings = [finding for cause, finding in causes_of(engine) if cause == remark.about] if engine else []
    return [*remark.details, *(line for finding in findings[:1] for line in lines_of(finding.message))]


def _remarks(old: Entry | None, new: Entry | None, engine: EngineResult | None) -> Iterator[_Remark]:
    """Yield each change in one entry. None means that the entry is absent on that side."""
    first, *rest = lines_of((engine and engine.reason) or "")
    why, details = first and f" {first}", [*rest, *([f"Log: {engine.log}"] if engine and engine.log else [])]
    ran_before = old is not None and old.ran
    if new is None:
        yield _Remark("failure" if ran_before else "note", "not-run", "It is in the baseline, and not in this run.")
    elif not new.ran and ran_before:
        how = "was skipped" if new.verdict is Verdict.SKIPPED else "could not be tested"
        yield _Remark("failure", "not-run", f"It ran for the baseline, and now {how}.{why}", details=details)
    elif new.verdict is Verdict.ERROR:
        yield _Remark("error", "not-run", f"It could not be tested.{why}", details=details)
    elif old is not None and old.ran:
        yield from _model(old, new)
        yield from _divergences(old, new)
        yield from _circumstances(old, new)
        # A crash always loses coverage, and is already reported, unless it is only newly covered.
        crashes = [cause for cause in new.causes if cause.is_crash and not scope.is_newly_covered(cause, old, new)]
        if old.crashed or not crashes:
            yield from _coverage(old, new)
        yield from _growth(old, new)
    elif old is None or new.ran:
        yield _Remark("note", "new-case", f"New, with the verdict {new.verdict}.")
        # Without a baseline entry, the case's `expect` says which divergences are known.
        if new.verdict in (Verdict.DIVERGED, Verdict.CRASHED):
            yield from _regressions(Entry(verdict=Verdict.MATCH), new, _causes(new))


def _causes(entry: Entry) -> list[Cause]:
    return [*{cause.identity: cause for cause in entry.causes if cause.code != Code.EXPECT_NOT_MET}.values()]


def _counterpart(cause: Cause, entry: Entry) -> Cause | None:
    """Return the same cause in `entry`. A crash without a signature, from the first release, is known by its type."""
    alike = (other for other in entry.causes if other.identity == cause.identity)
    return next((o for o in alike if None in (o.signature, cause.signature) or o.signature == cause.signature), None)


def _divergences(old: Entry, new: Entry) -> Iterator[_Remark]:
    added = [cause for cause in _causes(new) if not _counterpart(cause, old)]
    covered = [cause for cause in added if scope.is_newly_covered(cause, old, new)]
    regressions = [cause for cause in added if cause not in covered]
    yield from _regressions(old, new, regressions)
    for cause in [cause for cause in _causes(new) if _sooner(cause, _counterpart(cause, old))][:1]:
        before, now = _moment(_counterpart(cause, old) or cause), _moment(cause)
        message = f"The divergence at {cause} moved earlier, from {before} to {now}."
        yield _Remark("failure", "moved-earlier", message, cause)
    if grown := [*growth.grown(old, new)]:
        more = [f"And {len(grown) - _LISTED} more."] if len(grown) > _LISTED else []
        yield _Remark("failure", "divergence-grew", f"The known error at {grown[0]}", details=grown[1:_LISTED] + more)
    if not regressions and (spread := growth.spread(old, new)):
        yield _Remark("failure", "divergence-grew", f"A known error has spread to {_listed(spread)}.")
    if covered:
        message = (
            f"Newly covered: {_listed(covered)}. The baseline's run did not test this, so it may be an old fault. "
            "To accept it, run the same command with --update."
        )
        yield _Remark("warning", "newly-covered", message, covered[0])
    # A cause is not fixed if a new crash or lost coverage merely hides it, or if it is now put down to another.
    wrong = {error.identity[:3] for error in new.errors}
    gone = [cause for cause in _causes(old) if not _counterpart(cause, new) and cause.identity not in wrong]
    if gone and not any(cause.is_crash for cause in added) and not any(_coverage(old, new)):
        yield _Remark("note", "fixed", f"Fixed: {_listed(gone)}.")


def _regressions(old: Entry, new: Entry, added: list[Cause]) -> Iterator[_Remark]:
    if crashes := [cause for cause in added if cause.is_crash]:
        yield _Remark("failure", "new-crash", f"New crash: {_listed(crashes)}.", crashes[0])
    if others := [cause for cause in added if not cause.is_crash]:
        first = next(iter(_causes(old)), None)
        if first and _depth(others[0]) < _depth(first):
            message = f"New divergence: {_listed(others)}. It comes before the first known one, {first}."
            yield _Remark("failure", "moved-earlier", message, others[0])
        else:
            yield _Remark("failure", "new-divergence", f"New divergence: {_listed(others)}.", others[0])
    if new.verdict in (Verdict.DIVERGED, Verdict.CRASHED) and not new.causes and new.verdict is not old.verdict:
        yield _Remark("failure", "new-divergence", f"The verdict went from {old.verdict} to {new.verdict}.")
    if any(cause.code == Code.EXPECT_NOT_MET for cause in new.causes):
        message = 'A divergence that the case lists under "expect" is gone. Remove the entry.'
        yield _Remark("warning", Code.EXPECT_NOT_MET, message)


def _model(old: Entry, new: Entry) -> Iterator[_Remark]:
    changed = [f"it went from {old.model} to {new.model}"] if old.model and old.model != new.model else []
    # A newer transformers writes more keys into a tiny model's config, so only the keys that both have count.
    changed += [
        f"{key} went from {value} to {new.config[key]}"
        for key, value in old.config.items()
        if new.config.get(key, value) != value
    ]
    # Fewer tensors are lost coverage. More are the one sign of another model that every baseline holds.
    before, now = (entry.coverage.get(Stage.CHECKPOINT, 0) for entry in (old, new))
    tensors = [entry.coverage.get(Stage.WEIGHTS, 0) for entry in (old, new)]
    if not changed and 0 < before < now and 0 < tensors[0] < tensors[1]:
        changed = [f"it went from {tensors[0]} tensors to {tensors[1]}"]
    if changed:
        message = f"The model is not the baseline's: {_listed(changed)}. If that is meant, run with --update."
        yield _Remark("failure", "model", message)
    elif old.model is None and new.effort:
        yield _Remark("note", "old-format", _OLD_FORMAT)


def _coverage(old: Entry, new: Entry) -> Iterator[_Remark]:
    before, counts = scope.comparable_counts(old, new)
    lost = [
        f"{name} {count} to {counts.get(name, 0)}"
        for name, count in before.items()
        if counts.get(name, 0) < count * (1 - SCHEDULING_SLACK if name in scope.SCHEDULED else 1)
    ]
    if lost:
        yield _Remark("failure", "lost-coverage", f"Less was compared: {', '.join(lost)}.")
    gaps = [gap for gap in new.gaps if gap not in old.gaps and not scope.lacks_stage(old, gap.partition(" ")[0])]
    # A run that crashed has an incomplete list of gaps.
    if gaps and not old.crashed:
        yield _Remark("failure", "lost-coverage", f"No longer compared: {_listed(gaps)}.")
    if new.tolerance and (not old.tolerance or _looser(old.tolerance, new.tolerance)):
        message = f"The tolerance went from {old.tolerance or 'none'} to {new.tolerance}."
        yield _Remark("failure", "lost-coverage", message)


def _circumstances(old: Entry, new: Entry) -> Iterator[_Remark]:
    if old.device and new.device and old.device != new.device:
        level: Level = "failure" if "cpu" in (old.device, new.device) else "warning"
        yield _Remark(level, "device", f"The baseline was recorded on {old.device}, and this ran on {new.device}.")
    if new.paths and (missed := [path for path in old.paths if path not in new.paths]):
        yield _Remark("warning", "paths", f"Serving paths that the engine did not take this time: {', '.join(missed)}.")
    watched: list[tuple[Level, str, str]] = [
        ("warning", "revision", "The checkpoint's revision"),
        ("warning", "implementation", "The implementation"),
        ("note", "version", "The engine"),
        ("note", "reference", "The reference"),
    ]
    for level, name, subject in watched:
        before, now = getattr(old, name), getattr(new, name)
        if before and now and before != now:
            yield _Remark(level, name, f"{subject} went from {before} to {now}.")


def _growth(old: Entry, new: Entry) -> Iterator[_Remark]:
    """Yield the stages whose error grew within its limit. A higher effort has more inputs to find a worst one in."""
    for stage, margin in () if scope.is_wider(old, new) else new.margin.items():
        if stage in old.margin and margin >= max(GROWTH * old.margin[stage], LEAST_MARGIN):
            message = f"Error in {stage} grew from {old.margin[stage]:.0%} to {margin:.0%} of its limit."
            yield _Remark("warning", "error-grew", message)


def _looser(old: dict[str, float], new: dict[str, float]) -> bool:
    no_limit = float("inf")
    return new.get("kl", no_limit) > old.get("kl", no_limit) or new.get("top1", 0) < old.get("top1", 0)


def _depth(cause: Cause) -> tuple[int, bool, int]:
    """Return a sort key for how early a cause is. The stages that compare values rank equally, and sort by time."""
    stages = list(Stage)
    stage = stages.index(Stage.ACTIVATIONS if cause.stage in scope.SCHEDULED else cause.stage)
    return stage, cause.phase == "decode", 1 << 30 if cause.stage is Stage.LOGITS else cause.layer or 0


def _sooner(new: Cause, old: Cause | None) -> bool:
    if old is None or new.position is None or old.position is None or new.effort != old.effort:
        return False
    return (new.phase == "decode", new.position) < (old.phase == "decode", old.position)


def _moment(cause: Cause) -> str:
    return f"position {cause.position}" + (f" in {cause.phase}" if cause.phase else "")


def _listed(items: Sequence[object]) -> str:
    more = f" and {len(items) - _LISTED} more" if len(items) > _LISTED else ""
    return ", ".join(map(str, items[:_LISTED])) + more
