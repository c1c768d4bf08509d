"""Decide which CPUs and GPUs a run requests. Ray would queue a task that fits no node forever, so that is checked."""

from collections.abc import Sequence
from dataclasses import dataclass

from difftest.case import Case
from difftest.findings import Verdict

_CORES = 4
"""CPUs for a run without GPUs. Each run holds gigabytes of imported engines, so one per core would not fit."""


@dataclass(frozen=True)
class Capacity:
    """The CPUs and GPUs that a node offers or that a run requests."""

    cpus: int
    gpus: int

    def fits(self, nodes: Sequence["Capacity"]) -> bool:
        return any(self.cpus <= node.cpus and self.gpus <= node.gpus for node in nodes)

    def __str__(self) -> str:
        return f"{self.cpus} CPU{'s' * (self.cpus != 1)} and {self.gpus} GPU{'s' * (self.gpus != 1)}"


@dataclass(frozen=True)
class Unmet:
    """The verdict and reason for a run that no node can take."""

    verdict: Verdict
    reason: str


def need_of(case: Case, nodes: Sequence[Capacity], *, require_gpu: bool) -> Capacity | Unmet:
    """Return what a run of `case` requests. On a cluster with GPUs, every run takes at least one."""
    nodes = [node for node in nodes if node.cpus]
    if not nodes:
        return Unmet(Verdict.ERROR, "No node of the Ray cluster offers a CPU.")
    most = max(node.gpus for node in nodes)
    if require_gpu and not most:
        return Unmet(Verdict.ERROR, "--require-gpu is set, and no node of the Ray cluster has a GPU.")
    if case.requires.gpus > most:
        return Unmet(Verdict.SKIPPED, f"Needs {case.requires.gpus} GPUs, and no Ray node has more than {most}.")
    if not most:
        return Capacity(min(_CORES, *(node.cpus for node in nodes)), 0)
    gpus = max(map(case.gpus_needed, (*case.candidates, case.reference)))
    if gpus > most:
        return Unmet(Verdict.ERROR, f"Its parallel sizes take {gpus} GPUs, and no Ray node has more than {most}.")
    return Capacity(max(1, min(node.cpus * gpus // node.gpus for node in nodes if node.gpus >= gpus)), gpus)
