"""What a run asks Ray for. Ray lets a task that fits no node wait for ever, so that is settled here."""

from collections.abc import Sequence
from dataclasses import dataclass

from difftest.case import Case
from difftest.findings import Verdict

_CORES = 4
"""For a run without GPUs. Each holds gigabytes of imported engines, so one to a core would exhaust the memory."""


@dataclass(frozen=True)
class Resources:
    cpus: int
    gpus: int

    def fits(self, nodes: Sequence["Resources"]) -> bool:
        return any(self.cpus <= node.cpus and self.gpus <= node.gpus for node in nodes)

    def __str__(self) -> str:
        return f"{self.cpus} CPU{'s' * (self.cpus != 1)} and {self.gpus} GPU{'s' * (self.gpus != 1)}"


@dataclass(frozen=True)
class Unmet:
    verdict: Verdict
    reason: str


def need_of(case: Case, nodes: Sequence[Resources], *, require_gpu: bool) -> Resources | Unmet:
    """Where the cluster has GPUs every run takes one, as it would on a machine that has some."""
    nodes = [node for node in nodes if node.cpus]
    if not nodes:
        return Unmet(Verdict.ERROR, "No node of the Ray cluster offers a CPU.")
    most = max(node.gpus for node in nodes)
    if require_gpu and not most:
        return Unmet(Verdict.ERROR, "--require-gpu is set, and no node of the Ray cluster has a GPU.")
    if case.requires.gpus > most:
        return Unmet(Verdict.SKIPPED, f"Needs {case.requires.gpus} GPUs, and no Ray node has more than {most}.")
    if not most:
        return Resources(min(_CORES, *(node.cpus for node in nodes)), 0)
    gpus = max(map(case.gpus_needed, (*case.candidates, case.reference)))
    if gpus > most:
        return Unmet(Verdict.ERROR, f"Its parallel sizes take {gpus} GPUs, and no Ray node has more than {most}.")
    return Resources(max(1, min(node.cpus * gpus // node.gpus for node in nodes if node.gpus >= gpus)), gpus)
