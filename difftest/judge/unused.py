"""Name the modules that the engine loads and never applies, such as a norm that its block leaves out.

A module that the engine fuses away is never called either. So one counts only if the block agrees with a reference that
leaves it out too. `runner.extra.unused_modules` tries that.
"""

from __future__ import annotations

from functools import partial

from difftest.findings import Code, Finding, Stage
from difftest.judge import activations
from difftest.judge.evidence import Cause, Evidence, Outcome
from difftest.judge.series import with_effect
from difftest.trace.changes import Change


def suspects(evidence: Evidence) -> list[str]:
    """Return the parts with weights that the engine never called, in blocks whose own code gives a wrong value."""
    plan, called = evidence.plan, {series.point for series in evidence.replay.series}
    found = {point for aligned in evidence.aligned for point in aligned.modules}
    silent = (found & evidence.replay.silent.keys()) - called - {*plan.left_out}
    parts = [point for point in plan.points if point.name in silent and point.block and point.tensors]
    blocks = wrong_blocks(evidence) & {p.block for p in plan.points if p.name in called} if parts else set()
    return [point.name for point in parts if point.block in blocks]


def wrong_blocks(evidence: Evidence) -> set[str]:
    """Return the blocks in which a value is wrong that none of the compared parts produced."""
    wrong = (item.series for item in activations.scored(evidence) if item.score.first is not None)
    return {
        evidence.block_of(series.point)
        for series in wrong
        if (series.side == "in") != (evidence.block_of(series.point) == series.point)
        and series.key not in evidence.misaligned
    }


def judge(evidence: Evidence, observed: list[Finding]) -> Outcome:
    outcome = Outcome()
    for point in (point for point in evidence.plan.points if point.name in evidence.unused):
        reaches, name = partial(_is_in_block, point.block), point.name.rpartition(".")[2]
        message = "The engine loads this module's weights and never applies it. Without it, the reference agrees."
        finding = Finding(
            code=Code.UNUSED_MODULE,
            at_fault="engine",
            stage=Stage.WEIGHTS,
            location=point.name,
            layer=point.layer,
            message=message,
        )
        if effect := next(filter(reaches, observed), None):
            outcome.findings.append(with_effect(finding, effect))
            change = Change(kind="skip", target=point.name)
            outcome.causes.append(Cause(name=f"unused {name}", location=point.name, reaches=reaches, change=change))
    return outcome


def _is_in_block(block: str | None, finding: Finding) -> bool:
    return finding.location == block and finding.code in (Code.BLOCK_OUTPUT, Code.BETWEEN_MODULES)
