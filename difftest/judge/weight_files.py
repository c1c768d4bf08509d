"""Say which weight files the engine read, if they are not those that transformers reads."""

from __future__ import annotations

from difftest.findings import Code, Finding, Stage
from difftest.judge.evidence import Cause, Evidence, Outcome


def judge(evidence: Evidence, observed: list[Finding]) -> Outcome:
    """Return the outcome. Weights from another file can explain any difference in values."""
    read = next((loaded.files for loaded in evidence.loaded if loaded.files), None)
    if read is None:
        return Outcome()
    sides = f"The engine read {', '.join(read.engine)}, and transformers {', '.join(read.reference)}."
    taken = {tensor: file for tensor, file in read.from_others.items() if tensor in evidence.plan.parameters}
    cause = next((f for f in evidence.checkpoint if (f.code, f.severity) == (Code.COMPETING_WEIGHTS, "error")), None)
    if not taken or cause is None:
        return Outcome(notes=[sides])
    files = ", ".join(sorted(set(taken.values())))
    finding = Finding(
        code=Code.COMPETING_WEIGHTS,
        stage=Stage.WEIGHTS,
        at_fault="checkpoint",
        consequence=True,
        file=cause.file,
        message=f"{sides}\nIt kept {len(taken)} of the model's {len(evidence.plan.parameters)} tensors from {files}.",
    )
    everywhere = Cause(name="weight files", location=None, reaches=lambda _: True)
    return Outcome(findings=[finding], notes=[sides], causes=[everywhere])
