"""The weaker rule, for an engine held against another engine or against its own prefill.

Nothing is put back at each layer here, so rounding builds up with depth, and the limits are far wider than a replay's.
"""

from __future__ import annotations

import math
import statistics
from typing import Any

from difftest.findings import Code, Stage
from difftest.judge.evidence import Evidence, Outcome
from difftest.judge.rule import Score, at
from difftest.judge.series import Scored, outcome_of
from difftest.trace.replay import Series

LIMITS = {"float32": 1e-3, "float16": 0.03, "bfloat16": 0.2}
"""On each token in float32. Otherwise on the median of a phase's tokens, which a flipped expert does not move."""
_UNRELATED = 0.8


def judge(evidence: Evidence) -> list[tuple[Stage, Outcome]]:
    scored = [Scored(series, _score(evidence, series)) for series in evidence.replay.series]
    logits = [item for item in scored if item.series.side == "logits"]
    # Two engines may mean different things by a block's output. The logits decide, and the blocks say where.
    wrong = {item.series.input for item in logits if item.score.first is not None}
    wrong |= {item.series.input for item in scored if not item.score.finite}
    blocks = [i for i in scored if i.series.side == "out" and (i.score.first is None or i.series.input in wrong)]

    def describe(item: Scored, extent: str) -> dict[str, Any]:
        peer = evidence.plan.peer
        headline = f"Its output differs from that of {peer}." if peer else "Its decode disagrees with its own prefill."
        code = Code.AGAINST_ENGINE if peer else Code.PREFILL_AGAINST_DECODE
        return {"code": code, "location": item.series.point, "message": f"{headline}\n{extent}"}

    return [
        (Stage.ACTIVATIONS, outcome_of(evidence, Stage.ACTIVATIONS, blocks, describe)),
        (Stage.LOGITS, outcome_of(evidence, Stage.LOGITS, logits, describe)),
    ]


def _score(evidence: Evidence, series: Series) -> Score:
    dtype, finite = evidence.plan.dtype, all(map(math.isfinite, series.error))
    phases: dict[bool, list[int]] = {}
    prompt = len(evidence.input(series.input).ids)
    for row, position in enumerate(series.positions):
        phases.setdefault(position < prompt, []).append(row)
    typical = max if dtype == "float32" else statistics.median
    sizes = {tuple(rows): typical(at(series.error, rows)) if finite else math.inf for rows in phases.values()}
    # The median of one or two tokens is no guard against a flipped expert, so those count only if far off.
    sizes = {rows: size for rows, size in sizes.items() if len(rows) > 2 or dtype == "float32" or size > _UNRELATED}
    beyond = (row for rows, size in sizes.items() if size > LIMITS[dtype] for row in rows)
    first = next((row for row in beyond if not series.error[row] <= LIMITS[dtype]), None)
    size = max(sizes.values(), default=0.0)
    return Score(size / LIMITS[dtype], 0.0, first, f"off by {size:.2g}" if finite else "NaN or infinite", finite)
