"""The weaker rule, for an engine that is compared with another engine or with its own prefill.

No value is inserted between layers here, so rounding accumulates with depth, and the limits are far wider than a
replay's.
"""

from __future__ import annotations

import math
import statistics
from dataclasses import replace
from functools import partial
from typing import Any

from difftest.findings import Code, Gap, Stage
from difftest.judge import cache
from difftest.judge.evidence import Evidence, Outcome
from difftest.judge.rule import Score, at
from difftest.judge.series import Scored, outcome_of
from difftest.trace.replay import Series

LIMITS = {"float32": 1e-3, "float16": 0.03, "bfloat16": 0.2}
"""The limit on each token in float32, and otherwise on a phase's median token, which a flipped expert does not move."""
_UNRELATED = 0.8


def judge_blocks(evidence: Evidence) -> Outcome:
    scored = [Scored(series, _score(evidence, series)) for series in evidence.replay.series]
    # Two engines may mean different things by a block's output. The logits decide, and the blocks locate it.
    wrong = {i.series.input for i in scored if i.score.first is not None and i.series.side == "logits"}
    wrong |= {item.series.input for item in scored if not item.score.finite}
    blocks = [i for i in scored if i.series.side == "out" and (i.score.first is None or i.series.input in wrong)]
    return outcome_of(evidence, Stage.ACTIVATIONS, blocks, partial(_describe, evidence.plan.peer))


def judge_logits(evidence: Evidence) -> Outcome:
    logits = [Scored(series, _score(evidence, series)) for series in evidence.replay.series if series.side == "logits"]
    return outcome_of(evidence, Stage.LOGITS, logits, partial(_describe, evidence.plan.peer))


def judge_cache(evidence: Evidence) -> Outcome:
    """Check only the shapes, and list as gaps what a replay would have compared."""
    reason = f"Only the engine's agreement with itself was checked. {evidence.plan.no_reference}"
    if evidence.plan.peer:
        reason = f"Against {evidence.plan.peer} there is no replay: blocks and logits are compared by a weaker rule."
    gaps = [Gap(stage=stage, reason=reason) for stage in (Stage.ACTIVATIONS, Stage.CACHE, Stage.LOGITS)]
    return replace(cache.judge(evidence), gaps=gaps)


def _describe(peer: str | None, item: Scored, extent: str) -> dict[str, Any]:
    headline = f"Its output differs from that of {peer}." if peer else "Its decode disagrees with its own prefill."
    code = Code.AGAINST_ENGINE if peer else Code.PREFILL_AGAINST_DECODE
    return {"code": code, "location": item.series.point, "message": f"{headline}\n{extent}"}


def _score(evidence: Evidence, series: Series) -> Score:
    dtype, finite = evidence.plan.dtype, all(map(math.isfinite, series.error))
    phases: dict[bool, list[int]] = {}
    prompt = len(evidence.input(series.input).ids)
    for row, position in enumerate(series.positions):
        phases.setdefault(position < prompt, []).append(row)
    typical = max if dtype == "float32" else statistics.median
    sizes = {tuple(rows): typical(at(series.error, rows)) if finite else math.inf for rows in phases.values()}
    # The median of one or two tokens is not robust to a flipped expert, so they count only if far off.
    sizes = {rows: size for rows, size in sizes.items() if len(rows) > 2 or dtype == "float32" or size > _UNRELATED}
    beyond = (row for rows, size in sizes.items() if size > LIMITS[dtype] for row in rows)
    first = next((row for row in beyond if not series.error[row] <= LIMITS[dtype]), None)
    size = max(sizes.values(), default=0.0)
    return Score(size / LIMITS[dtype], 0.0, first, f"off by {size:.2g}" if finite else "NaN or infinite", finite)
