"""Split the gap in an RL dump: the dump against a fresh engine, the engine against the reference, and rounding."""

from __future__ import annotations

from difftest.findings import Finding
from difftest.judge.evidence import Evidence, Outcome


def judge(evidence: Evidence, observed: list[Finding]) -> Outcome:
    if evidence.rollouts is None:
        return Outcome()
    from difftest.judge.rollouts import split  # this imports NumPy, which no other check needs

    return split.judge(evidence, evidence.rollouts, observed)


def required(evidence: Evidence, compared: int) -> str | None:
    if not evidence.plan.rollouts or evidence.crash is not None:
        return None
    failure = evidence.rollouts.failure if evidence.rollouts else "The engine did not score them."
    return failure and f"The rollouts were not compared in full. {failure}"
