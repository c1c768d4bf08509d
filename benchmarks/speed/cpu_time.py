"""Measure the CPU time of a case. Wall time would not do, since two ranks on two cores hide their own cost."""

from __future__ import annotations

import contextlib
import time
from concurrent.futures import ThreadPoolExecutor, wait

import psutil

from difftest.case import Case, Setup
from difftest.case.model import Tiny
from difftest.findings import Verdict
from difftest.runner import Runner


def plain_case(runner: Runner, engine: str, model: Tiny | str) -> Case:
    """Return a case with no feature, after a quick run of it, so that no later run pays for importing the engine."""
    case = Case(name=engine, model=model, engines=(Setup(name=engine, engine=engine),))
    cpu_seconds(runner, case.model_copy(update={"effort": "quick"}))
    return case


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
