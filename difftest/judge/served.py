"""Check the log-probabilities of the served run, which uses the engine's defaults and no hooks."""

from __future__ import annotations

from difftest.findings import Code, Finding, Gap, Stage
from difftest.judge import rule, sizes
from difftest.judge.evidence import Evidence, Moment, Outcome
from difftest.trace.replay import Served

RATIO = 4.0
"""The limit, as a multiple of the reference's rounding.

Two runs that each have that much rounding differ by about 1.4 times it.
"""
FLOOR = {"float32": 2.5e-4, "float16": 2e-3, "bfloat16": 1.6e-2}
"""The least rounding that is assumed for a log-probability, in nats."""
_AFTER_ALL = Moment(1 << 30, 1, False, 0, True, 0)


def judge(evidence: Evidence) -> Outcome:
    served, outcome = evidence.served, Outcome()
    if served is None:
        return outcome
    rows = _rows(served)
    if rows:
        _compare(evidence, served, rows, outcome)
    if served.failure or not rows:
        outcome.measures["served"] = "could not test"
        outcome.gaps.append(Gap(stage=Stage.LOGITS, reason=f"The served run was not compared: {served.failure}"))
    elif not served.differs and served.observed:
        outcome.compared, outcome.measures["served"] = 0, "diverged" if outcome.timed else "not exercised"
        reason = "The served run was not exercised: here it uses no CUDA graphs and no compilation."
        outcome.gaps.append(Gap(stage=Stage.LOGITS, reason=reason))
    else:
        outcome.measures["served"] = "diverged" if outcome.timed else "match"
    return outcome


def _rows(served: Served) -> list[tuple[str, int, float, float]]:
    """Return (input, position, the served run's gap, the rounding baseline's gap) for each token."""
    rows = []
    for agreement in served.agreements:
        answers = served.log_probabilities[agreement.input]
        against = agreement.engine.log_probability if served.observed else agreement.log_probability
        for row, position in enumerate(agreement.positions):
            if position < len(answers) and (answer := answers[position]) is not None:
                noise = abs(agreement.rounding.log_probability[row] - agreement.log_probability[row])
                rows.append((agreement.input, position, abs(answer - against[row]), noise))
    return rows


def _compare(evidence: Evidence, served: Served, rows: list[tuple[str, int, float, float]], outcome: Outcome) -> None:
    outcome.compared = len({name for name, *_ in rows})
    limit = RATIO * max(rule.rms([noise for *_, noise in rows]), FLOOR[evidence.plan.dtype])
    shares = []
    for phase in ("prefill", "decode"):  # only decode may use CUDA graphs, and its few rows must not be diluted
        in_phase = [row for row in rows if evidence.phase(row[0], row[1]) == phase]
        gap = rule.rms([row[2] for row in in_phase]) if in_phase else 0.0
        shares.append(gap / limit)
        if not gap <= limit and not outcome.timed:
            name, position, *_ = next(row for row in in_phase if not row[2] <= limit)
            against = "the observed run's" if served.observed else "the reference's"
            message = (
                f"As served, the engine's log-probabilities differ from {against}.\n"
                f"In {phase} the gap is {gap:.2g} (root mean square), and the limit {limit:.2g}."
            )
            finding = Finding(
                code=Code.SERVED,
                at_fault="engine",
                stage=Stage.LOGITS,
                phase=phase,
                input=name,
                position=position,
                message=message,
                sizes=sizes.of_figure(gap),
            )
            outcome.timed.append((_AFTER_ALL, finding))
    outcome.measures["served_margin"] = round(max(shares), 3)
