"""Check that a quantised cache uses the checkpoint's scales, and say when too little of a stage was judged."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

from difftest.findings import UNJUDGED, Code, Finding, Stage
from difftest.judge.evidence import Evidence, Moment, Outcome
from difftest.judge.series import CACHES

_AT_LOAD = -1


def judge_scales(evidence: Evidence) -> Outcome:
    """Report the first wrong scale of each severity.

    FP8 rounds alike at any scale until it clips, so a wrong scale may show on other inputs than these. An engine that
    keeps the default of 1 may have no support for the checkpoint's scales, which is only a warning.
    """
    outcome = Outcome()
    for default in (False, True):
        wrong = [scale for scale in evidence.replay.wrong_scales if (scale.engine == 1) == default]
        for first in sorted(wrong, key=lambda scale: scale.layer)[:1]:
            more = f"\n{len(wrong) - 1} more scales differ too." if len(wrong) > 1 else ""
            finding = Finding(
                code=Code.CACHE_SCALE,
                severity="warning" if default else "error",
                at_fault="engine",
                stage=Stage.CACHE,
                location=evidence.plan.cache_point(first.layer, first.kind),
                layer=first.layer,
                message=f"The engine scales the cached {CACHES[first.kind]} of layer {first.layer} by "
                f"{first.engine:.4g}, and the checkpoint's {first.tensor} is {first.checkpoint:.4g}.{more}",
            )
            if default:
                outcome.findings.append(finding)
            else:
                outcome.timed.append((Moment(_AT_LOAD, first.layer, False, 0, False, 0), finding))
    return outcome


def mostly_unjudged(unjudged: Collection[int | None], layers: int) -> dict[str, Any]:
    """Return the measure that takes a stage's tick away, if at least half of its layers were not judged in full."""
    count = len(set(unjudged) - {None})
    return {UNJUDGED: {"layers": count, "of": layers}} if count and 2 * count >= layers else {}
