"""Run a whole hunt over some common types: the cost of a variation against a default case, and the hunt's memory."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator
from pathlib import Path

import psutil

from benchmarks.speed.rows import Row
from difftest.case import Case, Setup, Tiny
from difftest.errors import DifftestError
from difftest.hunt.book import Book
from difftest.hunt.schedule import Hunt, HuntOptions
from difftest.report.listener import Listener
from difftest.runner import Runner

_TYPES = (
    *("llama", "mixtral", "qwen3", "gemma2", "deepseek_v3", "cohere", "gemma3_text", "glm4", "gpt2"),
    *("granite", "granitemoe", "mistral", "olmo2", "phi3", "qwen2", "qwen2_moe", "qwen3_moe", "stablelm", "starcoder2"),
)
_CASES = _TYPES[:5]
_SETUPS = tuple(Setup(name=name, engine=name) for name in ("vllm", "sglang"))
_LEAST, _WARM = 1000, 100


class _Samples(Listener):
    """After each unit of work: the variations so far, the machine's CPU time, and the memory that the hunt keeps."""

    def __init__(self, book: Book) -> None:
        self._book = book
        self.taken: list[tuple[int, float, float]] = []

    def progress(self, line: str) -> None:
        megabytes = 0.0
        for process in (psutil.Process(), *psutil.Process().children()):  # the driver and the workers
            with contextlib.suppress(psutil.NoSuchProcess):
                megabytes += process.memory_info().rss / 1e6
        self.taken.append((sum(row.variations for row in self._book.ledger.architectures), _busy(), megabytes))


def _busy() -> float:
    """Return the CPU time of the whole machine. An engine lives for under a second, too short to sample by process."""
    times = psutil.cpu_times()
    return times.user + times.system


def _default_case(work: Path) -> float:
    """Return the CPU time of a default tiny case on one engine, with the engines already imported."""
    cases = [Case(name=name, model=Tiny(tiny=name), engines=_SETUPS) for name in _CASES]
    with Runner(work) as runner:
        runner.run(cases[0].model_copy(update={"effort": "quick"}), None)
        before = _busy()
        for _, outcome in runner.run_all([(case, None) for case in cases]):
            if isinstance(outcome, DifftestError):
                raise outcome
        return (_busy() - before) / (len(cases) * len(_SETUPS))


def measure(work: Path) -> Iterator[Row]:
    samples = _Samples(book := Book(work / "ledger.json"))
    Hunt(book, HuntOptions(types=_TYPES, setups=_SETUPS, seconds=math.inf, seed=0), work, samples).run()
    _, start, _ = [sample for sample in samples.taken if not sample[0]][-1]
    count, end, megabytes = samples.taken[-1]
    if count < _LEAST:
        raise RuntimeError(f"The hunt tried only {count} variations. Add types.")
    yield Row(
        work="A variation on one engine, with its share of building, shrinking and placing",
        figure=(end - start) / count,
        against="a default tiny case",
        baseline=_default_case(work),
        unit="CPU s",
        limit=1 / 3,
        detail=f"{count} variations, {len(book.new)} findings",
    )
    yield Row(
        work=f"The memory of a hunt after {count} variations",
        figure=megabytes,
        against=f"after the first {_WARM}",
        baseline=next(sample[2] for sample in samples.taken if sample[0] >= _WARM),
        unit="MB",
        limit=1.05,
    )
