"""``python -m benchmarks.mutation.host ENGINE FD``: import an engine once, and serve the workload with any mutant.

This runs in the engine's interpreter. Each request on the connection FD names a method of `Host`.
"""

from __future__ import annotations

import contextlib
import gc
import importlib
import json
import os
import sys
import tempfile
from collections.abc import Iterator
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from benchmarks.mutation import workload
from benchmarks.mutation.apply import Compiled
from benchmarks.mutation.clients import CLIENTS
from benchmarks.mutation.mutants import module_of
from benchmarks.mutation.paused import Job, PausedEngine, Stopped
from benchmarks.mutation.tracing import read_lines

_HANG_FACTOR = 4
"""A run has hung once it takes this many times the CPU time of the unmutated run."""


class Host:
    def __init__(self, engine: str) -> None:
        self._client, self._folder = CLIENTS[engine], Path(tempfile.mkdtemp())
        self._client.preload()
        self._package = Path(str(sys.modules[engine].__file__)).parent
        self._engines: dict[str, PausedEngine] = {}
        self._expected: dict[str, tuple[dict[str, Any], workload.Outputs, float]] = {}
        gc.freeze()

    def survey(self, model: str) -> dict[str, Any]:
        """Start an unmutated engine, and keep its outputs. Return the lines that it ran, starting and serving."""
        engine = self._engines[model] = PausedEngine(self._client, model, self._folder, Job({}, traced=self._package))
        stops = workload.choose_stops(engine.run(Job({}), float("inf"))[0])
        expected, _ = engine.run(Job(stops, traced=self._package), float("inf"))
        lines = {}
        for phase in ("starting", "serving"):
            lines[phase] = read_lines(path := self._folder / f"{phase}.lines")
            path.unlink()
        self._warm_up(json.loads((self._folder / "modules.json").read_text(encoding="utf-8")), lines)
        engine.close()
        engine = self._engines[model] = PausedEngine(self._client, model, self._folder, Job({}))
        again, seconds = engine.run(Job(stops), float("inf"))
        if changed := workload.differences(expected, again):
            raise RuntimeError(f"Two runs of {model} without a mutant differ in {changed}.")
        self._expected[model] = (stops, expected, seconds)
        print(f"{model} starts in {engine.start_seconds:.2f} s and serves in {seconds:.2f} s: {expected}")
        return {"package": str(self._package), **lines}

    def screen(self, model: str, module: str, edit: dict[str, Any], restart: bool) -> tuple[str, list[str]]:
        """Return the mutant's outcome and the outputs that it changed. With `restart`, apply it before the start."""
        stops, expected, seconds = self._expected[model]
        (reached := self._folder / "reached").unlink(missing_ok=True)
        mutant = Compiled.of(module, edit, str(reached))
        try:
            with self._engine(model, mutant if restart else None) as engine:
                outputs, _ = engine.run(Job(stops, None if restart else mutant), _HANG_FACTOR * seconds)
            changed = workload.differences(expected, outputs)
            outcome = "silent" if changed else "same"
        except Stopped as stopped:
            outcome, changed = stopped.args[0], []
        return (outcome, changed) if reached.exists() else ("not applied", [])

    def close(self) -> None:
        for engine in self._engines.values():
            engine.close()

    @contextlib.contextmanager
    def _engine(self, model: str, mutant: Compiled | None) -> Iterator[PausedEngine]:
        if mutant is None:
            yield self._engines[model]
        else:
            with contextlib.closing(PausedEngine(self._client, model, self._folder, Job({}, mutant))) as engine:
                yield engine

    def _warm_up(self, modules: list[str], lines: dict[str, dict[str, set[int]]]) -> None:
        """Import modules and translate Triton kernels here, so that no run has to."""
        from triton.runtime.interpreter import InterpretedFunction

        started, served = ([module_of(self._package.name, file) for file in files] for files in lines.values())
        for name in (*modules, *started, *served):
            with contextlib.suppress(ImportError):  # some entries of sys.modules are made at run time
                importlib.import_module(name)
        for module in filter(None, map(sys.modules.get, served)):
            for value in list(vars(module).values()):
                if type(value) is InterpretedFunction:
                    value.rewrite()
        gc.freeze()


def main(engine: str, descriptor: str) -> None:
    gc.disable()  # collecting during the import only costs time
    host, driver = Host(engine), Connection(int(descriptor))
    gc.enable()
    os.register_at_fork(after_in_child=driver.close)
    with contextlib.closing(host), contextlib.suppress(EOFError):
        while True:
            method, arguments = driver.recv()
            driver.send(getattr(host, method)(*arguments))
    os._exit(0)  # a normal exit takes seconds once an engine is imported


if __name__ == "__main__":
    main(*sys.argv[1:])
