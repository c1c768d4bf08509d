"""List the changes since the baseline, each with its level. docs/gate.md has the table."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from difftest.errors import ExitCode
from difftest.findings import CRASH_CODES, CaseResult, Code, Stage, Verdict
from difftest.gate.baseline import Baseline, Cause, Entry
from difftest.gate.entries import entries_of
from difftest.report.results import Change, Level

_Remark = tuple[Level, str, str]

SCHEDULED = (Stage.ACTIVATIONS, Stage.CACHE, Stage.LOGITS)
SCHEDULING_SLACK = 0.1
"""The share by which the counts of the `SCHEDULED` stages may fall, since they vary with batching.

The counts of `inputs`, `tokens` and `tensors` do not vary.
"""
GROWTH, LEAST_MARGIN = 2.0, 0.2
"""Error has grown if it is this many times the baseline's, and at least this share of its limit."""
_LISTED = 3
_REUSED = "Judged from a stored trace, and not run again. For a release, run with --no-cache or --difftest-no-cache."
_ORDER: tuple[Level, ...] = ("failure", "error", "warning", "note")


def compare(baseline: Baseline, results: Sequence[CaseResult]) -> list[Change]:
    """Return the changes from `baseline` to `results`, most severe first."""
    entries = entries_of(results)
    reasons = {(case.id, engine.name): engine.reason for case in results for engine in case.engines}
    changes = [
        Change(level, code, *key, message)
        for key in sorted(baseline.keys() | entries.keys())
        for level, code, message in _remarks(baseline.get(key), entries.get(key), reasons.get(key))
    ]
    changes += [
        Change("note", "reused", case.id, engine.name, _REUSED)
        for case in results
        for engine in case.engines
        if engine.reused
    ]
    return sorted(changes, key=lambda change: _ORDER.index(change.level))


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


def _remarks(old: Entry | None, new: Entry | None, reason: str | None) -> Iterator[_Remark]:
    """Yield (level, code, message) for each change in one entry. None means that the entry is absent on that side."""
    why = f" {reason.strip().splitlines()[0]}" if reason and reason.strip() else ""
    ran_before = old is not None and old.ran
    if new is None:
        yield "failure" if ran_before else "note", "not-run", "It is in the baseline, and not in this run."
    elif not new.ran and ran_before:
        how = "was skipped" if new.verdict is Verdict.SKIPPED else "could not be tested"
        yield "failure", "not-run", f"It ran for the baseline, and now {how}.{why}"
    elif new.verdict is Verdict.ERROR:
        yield "error", "not-run", f"It could not be tested.{why}"
    elif old is not None and old.ran:
        yield from _divergences(old, new)
        yield from _circumstances(old, new)
        # A crash always loses coverage, and is already reported.
        if _crashed(old) or not _crashed(new):
            yield from _coverage(old, new)
        yield from _growth(old, new)
    elif old is None or new.ran:
        yield "note", "new-case", f"New, with the verdict {new.verdict}."
        # Without a baseline entry, the case's `expect` says which divergences are known.
        if new.verdict in (Verdict.DIVERGED, Verdict.CRASHED):
            yield from _divergences(Entry(verdict=Verdict.MATCH), new)


def _divergences(old: Entry, new: Entry) -> Iterator[_Remark]:
    known, found = ({c.identity: c for c in entry.causes if c.code != Code.EXPECT_NOT_MET} for entry in (old, new))
    added = [cause for identity, cause in found.items() if identity not in known]
    if crashes := [cause for cause in added if _is_crash(cause)]:
        yield "failure", "new-crash", f"New crash: {_listed(crashes)}."
    if others := [cause for cause in added if not _is_crash(cause)]:
        first = next(iter(known.values()), None)
        if first and _depth(others[0]) < _depth(first):
            yield "failure", "moved-earlier", f"The first divergence moved earlier, from {first} to {_listed(others)}."
        else:
            yield "failure", "new-divergence", f"New divergence: {_listed(others)}."
    for cause in [cause for identity, cause in found.items() if _sooner(cause, known.get(identity))][:1]:
        before, now = _moment(known[cause.identity]), _moment(cause)
        yield "failure", "moved-earlier", f"The divergence at {cause} moved earlier, from {before} to {now}."
    if new.verdict in (Verdict.DIVERGED, Verdict.CRASHED) and not new.causes and new.verdict is not old.verdict:
        yield "failure", "new-divergence", f"The verdict went from {old.verdict} to {new.verdict}."
    if any(cause.code == Code.EXPECT_NOT_MET for cause in new.causes):
        yield (
            "warning",
            Code.EXPECT_NOT_MET,
            'A divergence that the case lists under "expect" is gone. Remove the entry.',
        )
    # A cause is not fixed if a new crash or lost coverage merely hides it.
    gone = [cause for identity, cause in known.items() if identity not in found]
    if gone and not crashes and not any(_coverage(old, new)):
        yield "note", "fixed", f"Fixed: {_listed(gone)}."


def _coverage(old: Entry, new: Entry) -> Iterator[_Remark]:
    lost = [
        f"{name} {count} to {new.coverage.get(name, 0)}"
        for name, count in old.coverage.items()
        if new.coverage.get(name, 0) < count * (1 - SCHEDULING_SLACK if name in SCHEDULED else 1)
    ]
    if lost:
        yield "failure", "lost-coverage", f"Less was compared: {', '.join(lost)}."
    # A run that crashed has an incomplete list of gaps.
    if not _crashed(old) and (gaps := [gap for gap in new.gaps if gap not in old.gaps]):
        yield "failure", "lost-coverage", f"No longer compared: {_listed(gaps)}."
    if new.tolerance and (not old.tolerance or _looser(old.tolerance, new.tolerance)):
        yield "failure", "lost-coverage", f"The tolerance went from {old.tolerance or 'none'} to {new.tolerance}."


def _circumstances(old: Entry, new: Entry) -> Iterator[_Remark]:
    if old.device and new.device and old.device != new.device:
        level: Level = "failure" if "cpu" in (old.device, new.device) else "warning"
        yield level, "device", f"The baseline was recorded on {old.device}, and this ran on {new.device}."
    if new.paths and (missed := [path for path in old.paths if path not in new.paths]):
        yield "warning", "paths", f"Serving paths that the engine did not take this time: {', '.join(missed)}."
    watched: list[tuple[Level, str, str]] = [
        ("warning", "revision", "The checkpoint's revision"),
        ("warning", "implementation", "The implementation"),
        ("note", "version", "The engine"),
        ("note", "reference", "The reference"),
    ]
    for level, name, subject in watched:
        before, now = getattr(old, name), getattr(new, name)
        if before and now and before != now:
            yield level, name, f"{subject} went from {before} to {now}."


def _growth(old: Entry, new: Entry) -> Iterator[_Remark]:
    for stage, margin in new.margin.items():
        if stage in old.margin and margin >= max(GROWTH * old.margin[stage], LEAST_MARGIN):
            yield (
                "warning",
                "error-grew",
                f"Error in {stage} grew from {old.margin[stage]:.0%} to {margin:.0%} of its limit.",
            )


def _looser(old: dict[str, float], new: dict[str, float]) -> bool:
    no_limit = float("inf")
    return new.get("kl", no_limit) > old.get("kl", no_limit) or new.get("top1", 0) < old.get("top1", 0)


def _is_crash(cause: Cause) -> bool:
    return cause.code.partition(" ")[0] in CRASH_CODES


def _crashed(entry: Entry) -> bool:
    return any(map(_is_crash, entry.causes))


def _depth(cause: Cause) -> tuple[int, bool, int]:
    """Return a sort key for how early a cause is. The stages that compare values rank equally, and sort by time."""
    stages = list(Stage)
    stage = min(stages.index(cause.stage), stages.index(Stage.ACTIVATIONS))
    return stage, cause.phase == "decode", 1 << 30 if cause.stage is Stage.LOGITS else cause.layer or 0


def _sooner(new: Cause, old: Cause | None) -> bool:
    if old is None or new.position is None or old.position is None:
        return False
    return (new.phase == "decode", new.position) < (old.phase == "decode", old.position)


def _moment(cause: Cause) -> str:
    return f"position {cause.position}" + (f" in {cause.phase}" if cause.phase else "")


def _listed(items: Sequence[object]) -> str:
    more = f" and {len(items) - _LISTED} more" if len(items) > _LISTED else ""
    return ", ".join(map(str, items[:_LISTED])) + more
