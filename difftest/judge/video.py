"""The processor stage's checks of a video: its frame rate, the frames that are sampled, and M-RoPE positions."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import pairwise

from difftest.findings import Code, Finding, Severity, Stage
from difftest.judge import rule
from difftest.judge.evidence import Evidence, Outcome
from difftest.trace.plan import PlannedInput
from difftest.trace.replay import Series
from difftest.trace.video import Frames, Positions, Sampled

_RATE_TOLERANCE = 0.01
"""Decoders estimate the rate of a file whose frames are not evenly spaced in slightly different ways."""
_LISTED = 8
_finding = partial(Finding, at_fault="engine", stage=Stage.PROCESSOR)


def is_interval(series: Series) -> bool:
    """Return whether this tensor of the processor holds the time between frames, which no vision tower reads."""
    return series.side == "media" and "second_per_grid" in series.point


def judge(evidence: Evidence, outcome: Outcome) -> None:
    """Add the findings on every video input, in causal order."""
    for planned in (planned for planned in evidence.plan.inputs if planned.videos):
        for video in (video for video in planned.frames if video.engine):
            outcome.compared += 1
            outcome.findings += [replace(finding, input=planned.name) for finding in of_sampling(video)]
        for series in (s for s in evidence.replay.series if is_interval(s) and s.input == planned.name):
            outcome.compared += 1
            if rule.score(series, rule.coarser("float16", series.dtype)).first is not None:
                explained = any(f.code == Code.FRAME_RATE and f.input == planned.name for f in outcome.findings)
                outcome.findings.append(replace(_of_interval(planned, series), consequence=explained))
        if (positions := evidence.replay.positions.get(planned.name)) is not None:
            outcome.compared += 1
            outcome.findings += [] if positions.first is None else [_of_positions(planned, positions)]


def of_sampling(video: Sampled) -> Iterator[Finding]:
    """Yield the findings on how the engine read and sampled one video."""
    ours, theirs = video.reference, video.engine
    assert theirs is not None
    misread = abs(theirs.fps / ours.fps - 1) > _RATE_TOLERANCE or abs(theirs.total - ours.total) > 1
    if misread:
        message = (
            f"The engine reads the video as {theirs.total} frames at {theirs.fps:.4g} fps. "
            f"The file has {ours.total} frames at {ours.fps:.4g} fps."
        )
        yield _finding(code=Code.FRAME_RATE, message=message)
    if theirs.indices == ours.indices:
        return
    taken = replace(ours, indices=theirs.indices)
    lines = [f"The engine samples other frames than transformers: {_listed(taken)}, against {_listed(ours)}."]
    if not _is_even(taken):
        wrong, why = True, "Its frames are out of order, or leave out a part of the video."
    elif video.set_by:
        wrong, why = False, f"The case sets that with {video.set_by}."
    elif not video.prescribed:
        wrong, why = False, "The checkpoint's processor sets no sampling, so the engine may choose."
    elif abs(len(theirs.indices) - len(ours.indices)) > 1:
        wrong, why = True, "The checkpoint's processor sets the frame rate, and the engine takes another."
    else:
        wrong, why = False, "The rate is the checkpoint's, and the two round differently."
    lines += [why, "Everything else was compared on the engine's frames."]
    severity: Severity = "error" if wrong else "warning"
    finding = _finding(code=Code.FRAMES, severity=severity, message="\n".join(lines), consequence=wrong and misread)
    yield finding if wrong else replace(finding, at_fault="unknown")


def _is_even(frames: Frames) -> bool:
    """Return whether the frames ascend, and no stretch without one is over twice as long as their mean interval."""
    if not (taken := sorted(set(frames.indices))):
        return False
    steps = [later - earlier for earlier, later in pairwise([0, *frames.indices, frames.total - 1])]
    own = (taken[-1] - taken[0]) / (len(taken) - 1) if len(taken) > 1 else frames.total
    return min(steps[:-1]) >= 0 and max(steps) <= 2 * min(own, frames.total / len(frames.indices)) + 1


def _listed(frames: Frames) -> str:
    count, indices = len(frames.indices), [*map(str, frames.indices)]
    if frames.indices == [*range(frames.total)]:
        return f"all {count}"
    shown = indices if count <= _LISTED else [*indices[: _LISTED - 2], "...", indices[-1]]
    return f"{count} of {frames.total} ({', '.join(shown)}; {frames.rate:.3g} fps)"


def _of_interval(planned: PlannedInput, series: Series) -> Finding:
    lines = [f"The engine gives the model a wrong frame rate: its {series.point} differs."]
    if series.factor and len(planned.frames) == 1:
        rate = replace(planned.frames[0].reference, indices=planned.frames[0].used).rate
        lines.append(f"It takes its frames to be {rate / series.factor:.3g} fps, and they are {rate:.3g} fps.")
    return _finding(code=Code.FRAME_RATE, input=planned.name, message="\n".join(lines))


def _of_positions(planned: PlannedInput, found: Positions) -> Finding:
    lines = [
        f'The M-RoPE positions of {found.count} tokens of input "{planned.name}" differ.',
        f"Token {found.first} is at {tuple(found.engine)} in the engine and at {tuple(found.reference)} in the "
        "reference, as (time, height, width).",
    ]
    finding = _finding(code=Code.POSITIONS, input=planned.name, position=found.first, message="")
    if found.overlaps is not None:
        lines.append(
            f"The video reaches position {found.overlaps}. The engine starts the following text after it, and "
            "transformers inside it."
        )
        finding = replace(finding, severity="warning", at_fault="reference")
    return replace(finding, message="\n".join([*lines, "The model was compared on the engine's positions."]))
