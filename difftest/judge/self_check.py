"""With no reference: do the engine's decode steps agree with its own prefill of the same tokens?

Nothing is put back at each layer here, so rounding builds up with depth, and the limits are far wider than a replay's.
"""

from __future__ import annotations

import math
import statistics
from typing import Any

from difftest.findings import Stage
from difftest.judge.evidence import Evidence, Outcome
from difftest.judge.rule import Score
from difftest.judge.series import Scored, outcome_of
from difftest.trace.replay import Series

LIMITS = {"float32": 1e-3, "float16": 0.03, "bfloat16": 0.2}
"""On the median over the decode steps, which one flipped expert does not move."""


def judge(evidence: Evidence, stage: Stage) -> Outcome:
    side = "logits" if stage is Stage.LOGITS else "out"
    limit = LIMITS[evidence.plan.dtype]
    scored = [Scored(series, _score(series, limit)) for series in evidence.replay.series if series.side == side]
    return outcome_of(evidence, stage, scored, _describe)


def _score(series: Series, limit: float) -> Score:
    finite = all(map(math.isfinite, series.error))
    median = statistics.median(series.error) if finite else math.inf
    first = None if median <= limit else next(row for row, error in enumerate(series.error) if not error <= limit)
    return Score(median / limit, 0.0, first, f"off by {median:.2g}" if finite else "NaN or infinite", finite)


def _describe(item: Scored, extent: str) -> dict[str, Any]:
    message = f"The engine disagrees with itself at its {item.series.point}: decode against prefill.\n{extent}"
    return {"code": "prefill-against-decode", "location": item.series.point, "message": message}
