"""What do the built modules use?"""

from difftest.findings import Finding
from difftest.judge.evidence import Evidence, Outcome


def judge(evidence: Evidence, observed: list[Finding]) -> tuple[Outcome, list[Finding]]:
    return Outcome(), []
