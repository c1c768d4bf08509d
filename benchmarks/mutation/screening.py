"""The first phase: run mutants on the plain workload until each component has its quota of silent ones."""

from __future__ import annotations

import os
import subprocess
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from fnmatch import fnmatchcase
from multiprocessing.connection import Pipe
from pathlib import Path
from typing import Any

from benchmarks.mutation import workspace
from benchmarks.mutation.components import BUILDING, COMPONENTS, MAIN_MODEL, MODELS, PER_MODEL, component_of
from benchmarks.mutation.mutants import Mutant, drawn
from benchmarks.mutation.operators import edits
from benchmarks.mutation.results import SILENT, Log, Screened
from difftest.engines.sglang import cpu as sglang_cpu
from difftest.engines.vllm import cpu as vllm_cpu
from difftest.errors import CouldNotTest
from difftest.registry import PLUGINS
from difftest.runner.process.workers import expose_difftest

_COMMON_ENVIRONMENT = {
    "DO_NOT_TRACK": "1",
    "HF_HUB_OFFLINE": "1",
    "GLOO_SOCKET_IFNAME": "lo",
    "PYTHONHASHSEED": "0",
    "PYTHONSAFEPATH": "1",
    "PYTHONUNBUFFERED": "1",
    # A thread pool does not survive a fork.
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "TOKENIZERS_PARALLELISM": "false",
}
_ENVIRONMENT = {
    "vllm": {
        **vllm_cpu.ENVIRONMENT,
        "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
        "VLLM_HOST_IP": "127.0.0.1",
        "VLLM_LOGGING_LEVEL": "ERROR",
        "VLLM_NO_USAGE_STATS": "1",
    },
    "sglang": {
        **sglang_cpu.ENVIRONMENT,
        "HOST_IP": "127.0.0.1",
        "SGLANG_CUDA_COREDUMP_BEFORE_CRASH": "0",
        "SGLANG_HOST_IP": "127.0.0.1",
        "SGLANG_PYSPY_DUMP_BEFORE_CRASH": "0",
    },
}


def screen(engine: str, seed: int, quota: int, log: Log[Screened], out: Path) -> Iterator[Screened]:
    """Screen the engine's mutants that `log` lacks, and yield each result."""
    found = [entry.component for entry in log.by_id.values() if (entry.engine, entry.outcome) == (engine, SILENT)]
    if all(found.count(component) >= quota for component in COMPONENTS):
        return
    with _host(engine, out) as call:
        folders = {model: str(workspace.checkpoint(out, model)) for model in MODELS}
        surveys = {model: call("survey", folder) for model, folder in folders.items()}
        for mutant in unscreened(drawn(population(engine, surveys), seed), quota, log.by_id):
            restart = mutant.edit.line in surveys[mutant.model]["starting"].get(mutant.file, ())
            outcome, changed = call("screen", folders[mutant.model], mutant.module, asdict(mutant.edit), restart)
            entry = Screened(
                id=mutant.id,
                component=mutant.component,
                model=mutant.model,
                outcome=outcome,
                changed=changed,
                digest=mutant.edit.digest,
            )
            log.add(entry)
            yield entry


def population(engine: str, surveys: Mapping[str, Mapping[str, Any]]) -> Iterator[Mutant]:
    """Yield every mutant on the lines that the surveys executed. `surveys` has `Host.survey` for each model."""
    models: dict[tuple[str, str], dict[int, str]] = {}
    for model, survey in surveys.items():
        for phase in ("starting", "serving"):
            for file, lines in survey[phase].items():
                component = component_of(engine, file)
                wanted = phase == "serving" or any(fnmatchcase(file, glob) for glob in BUILDING)
                if component and wanted and (component in PER_MODEL or model == MAIN_MODEL):
                    models[file, component] = dict.fromkeys(lines, model) | models.get((file, component), {})
    for (file, component), model_of in models.items():
        source = Path(surveys[MAIN_MODEL]["package"], file).read_text(encoding="utf-8")
        for edit in edits(source, set(model_of)):
            yield Mutant(engine=engine, component=component, model=model_of[edit.line], file=file, edit=edit)


def unscreened(mutants: Sequence[Mutant], quota: int, done: Mapping[str, Screened]) -> Iterator[Mutant]:
    """Yield the mutants to screen next. The caller adds each one's result to `done` before it asks for another.

    The components take turns, one silent mutant each, so an interrupted run has a balanced sample.
    """

    def until_silent(queue: Iterable[Mutant]) -> Iterator[Mutant]:
        for mutant in (mutant for mutant in queue if mutant.line not in used_lines):
            if mutant.id not in done:
                yield mutant
            if done[mutant.id].outcome == SILENT:
                used_lines.add(mutant.line)
                return

    used_lines: set[str] = set()
    queues = [iter([mutant for mutant in mutants if mutant.component == component]) for component in COMPONENTS]
    for queue in queues * quota:
        yield from until_silent(queue)


@contextmanager
def _host(engine: str, out: Path) -> Iterator[Callable[..., Any]]:
    """Start `benchmarks.mutation.host`, and yield a function that calls its methods."""
    ours, theirs = Pipe()
    (log := out / "logs" / f"screening-{engine}.log").parent.mkdir(parents=True, exist_ok=True)

    def call(method: str, *arguments: Any) -> Any:
        try:
            ours.send((method, arguments))
            return ours.recv()
        except (EOFError, ConnectionError):
            raise CouldNotTest(f"The process that screens {engine} has ended. See {log}") from None

    with tempfile.TemporaryDirectory() as scratch, log.open("wb") as output:
        expose_difftest(Path(scratch), {group: entries for group, entries in PLUGINS.items() if "platform" in group})
        paths = {"PYTHONPATH": f"{scratch}{os.pathsep}{workspace.ROOT}", "TMPDIR": scratch}
        process = subprocess.Popen(
            [workspace.python(engine), "-m", "benchmarks.mutation.host", engine, str(theirs.fileno())],
            env=os.environ | _COMMON_ENVIRONMENT | _ENVIRONMENT[engine] | paths,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            pass_fds=[theirs.fileno()],
            start_new_session=True,
        )
        theirs.close()
        with process, ours:  # the host ends its engines and exits once the connection closes
            yield call
