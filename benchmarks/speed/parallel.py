"""Compare the CPU time of a case under each kind of parallelism with that of the same case on one rank.

CPU time, and not wall time, since two ranks on two cores would hide their own cost. The engines are already imported.
"""

from __future__ import annotations

import contextlib
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path

import psutil

from benchmarks.speed.rows import Row
from difftest.case import Case, Setup
from difftest.case.model import Tiny
from difftest.findings import Verdict
from difftest.runner import Runner, RunOptions

_KEYS = ("pipeline_parallel", "expert_parallel", "data_parallel")


def measure(work: Path) -> Iterator[Row]:
    with Runner(work, RunOptions(reuse=False)) as runner:
        for engine in ("vllm", "sglang"):
            model = Tiny(tiny="mixtral", config={"num_hidden_layers": 2})
            plain = Case(name=engine, model=model, engines=(Setup(name=engine, engine=engine),))
            cpu_seconds(runner, plain.model_copy(update={"effort": "quick"}))
            baseline = cpu_seconds(runner, plain)
            for key in _KEYS:
                yield Row(
                    work=f"A tiny Mixtral in {engine} with {key}: 2",
                    figure=cpu_seconds(runner, plain.model_copy(update={key: 2})),
                    against="one rank",
                    baseline=baseline,
                    unit="CPU s",
                    limit=2,
                )


def cpu_seconds(runner: Runner, case: Case) -> float:
    """Run the case, and add up the CPU time of every process. They are sampled, since the engine's are killed."""
    before, own = _used(), time.process_time() - time.thread_time()
    last = dict(before)
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(runner.run, case, "float32")
        while not wait([running], 0.1).done:
            last |= _used()
    (result,) = running.result().engines
    if result.verdict is not Verdict.MATCH:
        raise RuntimeError(f"{case.name} gave {result.verdict}: {result.reason}")
    own = time.process_time() - time.thread_time() - own
    return own + sum(seconds - before.get(pid, 0.0) for pid, seconds in (last | _used()).items())


def _used() -> dict[int, float]:
    found = {}
    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.NoSuchProcess):
            found[process.pid] = sum(process.cpu_times()[:2])
    return found
