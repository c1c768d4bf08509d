"""Run the faults and the clean cases, one engine at a time."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import product

from benchmarks.detection.clean import Clean
from benchmarks.detection.faults import DTYPES, ENGINES, LORA_KEYS, MODELS, Fault
from benchmarks.detection.results import Result
from benchmarks.detection.workspace import Workspace
from difftest.runner import Runner

Wanted = Callable[[str], bool]
"""A filter on run ids."""


def fault_id(fault: Fault, dtype: str, engine: str) -> str:
    return f"fault/{fault.name}/{dtype}/{engine}"


def clean_id(run: Clean, engine: str) -> str:
    return f"clean/{run.family}/{run.label}/{run.dtype}/{engine}"


def planted(runner: Runner, workspace: Workspace, faults: Sequence[Fault], wanted: Wanted) -> Iterator[Result]:
    for dtype, *needs in product(reversed(DTYPES), MODELS, (None, *LORA_KEYS), (False, True)):
        chosen = [
            fault
            for fault in faults
            if [fault.model, fault.lora, fault.source == "reload"] == needs and dtype in fault.dtypes
        ]
        todo = [(fault, name) for fault in chosen for name in fault.engines if wanted(fault_id(fault, dtype, name))]
        if not todo:
            continue
        case = workspace.planted(chosen[0].model, dtype, chosen)
        for fault, engine in todo:
            (result,) = runner.run(case, dtype, only=f"{fault.name}-{engine}").engines
            yield Result.of(fault_id(fault, dtype, engine), fault.name, dtype, result)


def clean(runner: Runner, workspace: Workspace, cases: Iterable[Clean], wanted: Wanted) -> Iterator[Result]:
    for run in cases:
        engines = [engine for engine in ENGINES if wanted(clean_id(run, engine))]
        if not engines:
            continue
        case = workspace.clean(run)
        for engine in engines:
            (result,) = runner.run(case, run.dtype, only=engine).engines
            yield Result.of(clean_id(run, engine), run.family, run.dtype, result)
