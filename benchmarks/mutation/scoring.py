"""The second phase: run difftest, with default inputs, on each silent mutant."""

from __future__ import annotations

import subprocess
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from functools import cache, partial
from pathlib import Path
from typing import Any

import yaml

from benchmarks.detection.results import Result
from benchmarks.mutation import workspace
from benchmarks.mutation.components import ENGINES, MODELS
from benchmarks.mutation.mutants import Mutant
from benchmarks.mutation.operators import edits
from benchmarks.mutation.results import Log, Scored, Screened, control_id
from difftest.case import Case, Setup, load_case
from difftest.errors import CouldNotTest
from difftest.findings import Verdict
from difftest.observe.wrapping import wrapped
from difftest.runner import Runner
from difftest.runner.process.session import JobFailed

_DTYPE = "float32"


def score(silent: Sequence[Screened], log: Log[Scored], out: Path, **case_keys: Any) -> Iterator[Scored]:
    """Score the mutants, and yield each result. Each engine and model first runs without a mutant, and must match."""
    with Runner(out) as runner:
        for model in MODELS:
            for engine in ENGINES:
                mutants = [_mutant(entry) for entry in silent if (entry.model, entry.engine) == (model, engine)]
                if not mutants:
                    continue
                case = _case(out, model, **case_keys)
                control = _run(runner, case, engine, control_id(engine, model))
                log.add(scored := Scored(id=control.id, change="", reached=False, result=control))
                yield scored
                for mutant in mutants if control.verdict is Verdict.MATCH else ():
                    log.add(scored := _run_mutant(runner, case, mutant))
                    yield scored


def _run(runner: Runner, case: Case, engine: str, identity: str) -> Result:
    (result,) = runner.run(case, _DTYPE, only=engine).engines
    return Result.of(identity, case.name, _DTYPE, result)


def _run_mutant(runner: Runner, case: Case, mutant: Mutant) -> Scored:
    with runner.resources.scratch.folder() as folder:
        reached = folder / "reached"
        with wrapped(runner.resources, "session", partial(_mutated_session, mutant, reached)):
            result = _run(runner, case, mutant.engine, mutant.id)
        change = f"{mutant.edit.old} → {mutant.edit.new}"
        return Scored(id=mutant.id, change=change, reached=reached.exists(), result=result)


@contextmanager
def _mutated_session(
    mutant: Mutant, reached: Path, original: Callable[..., Any], setup: Setup, *args: Any, **kwargs: Any
) -> Iterator[Any]:
    """Apply the mutant in each new session of its engine. A case's `patch` would miss the engine's other processes."""
    with original(setup, *args, **kwargs) as session:
        if setup.engine == mutant.engine:
            job = "benchmarks.mutation.apply:install"
            try:
                session.call(job, module=mutant.module, edit=asdict(mutant.edit), reached=reached)
            except JobFailed as failure:
                raise CouldNotTest(f"The mutant could not be applied: {failure}") from None
        yield session


@cache
def _case(out: Path, model: str, **keys: Any) -> Case:
    """Return one case for all of a model's runs, so that they share a reference."""
    engines = {engine: {"env": {"PYTHONPATH": str(workspace.ROOT)}} for engine in ENGINES}
    case = {"model": str(workspace.checkpoint(out, model)), "dtype": _DTYPE, "engines": engines, **keys}
    (path := out / "cases" / f"{model}.yaml").parent.mkdir(parents=True, exist_ok=True)
    path.write_text(yaml.safe_dump(case), encoding="utf-8")
    return load_case(path)


def _mutant(entry: Screened) -> Mutant:
    """Rebuild a listed mutant from the installed engine's source."""
    path = _package(entry.engine) / entry.file
    for edit in edits(path.read_text(encoding="utf-8"), {entry.line}) if path.exists() else ():
        mutant = Mutant(engine=entry.engine, component=entry.component, model=entry.model, file=entry.file, edit=edit)
        if (mutant.id, edit.digest) == (entry.id, entry.digest):
            return mutant
    raise CouldNotTest(f"{path}:{entry.line} is not the code that was screened. Screen this release of the engine.")


@cache
def _package(engine: str) -> Path:
    script = f"import importlib.util; print(importlib.util.find_spec({engine!r}).origin)"
    return Path(subprocess.check_output([workspace.python(engine), "-P", "-c", script], text=True).strip()).parent
