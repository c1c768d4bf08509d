"""Time `--watch` from an edit of qwen3.py, in a copy of each engine, to the verdict. Compare it with a cold run."""

from __future__ import annotations

import statistics
import time
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

import yaml

from benchmarks.speed import command
from benchmarks.speed.checkout import edit, editable_copy
from benchmarks.speed.rows import Row
from difftest.findings import Verdict

_MODEL_FILES = {"vllm": "model_executor/models/qwen3.py", "sglang": "srt/models/qwen3.py"}
_RIGHT, _WRONG = "self.head_dim**-0.5", "self.head_dim**-0.4"
_EDITS = [(_RIGHT, _WRONG, Verdict.DIVERGED), (_WRONG, _RIGHT, Verdict.MATCH)] * 2


def measure(work: Path) -> Iterator[Row]:
    for engine, model_file in _MODEL_FILES.items():
        python, package = editable_copy(engine, work / engine)
        case, setups = work / engine / "case.yaml", {engine: {"python": str(python)}}
        case.write_text(yaml.safe_dump({"model": {"tiny": "qwen3"}, "dtype": "float32", "engines": setups}))
        first, whole = _edit_times(case, package / model_file, work / engine / "watched")
        # The cold run comes last, so that it finds the engine in the page cache.
        cold = command.run(case, work / engine / "cold", work / engine / "store")
        yield Row(
            work=f"An edit to {engine}'s qwen3.py under `--watch`",
            figure=statistics.median(first),
            against="a cold run",
            baseline=cold.seconds,
            unit="s",
            limit=0.2,
            detail=f"median of {_listed(first)}; the whole workload of a match: {_listed(whole)}",
        )


def _listed(times: list[float]) -> str:
    return ", ".join(f"{seconds:.1f}" for seconds in times)


def _edit_times(case: Path, file: Path, out: Path) -> tuple[list[float], list[float]]:
    """Return the seconds from each edit to its first verdict, and to the end of each run that matches.

    Raise on a wrong verdict, since a stale one would be fast.
    """
    first, whole = [], []
    with closing(command.Watching(case, out)) as watching:
        watching.wait()
        for old, new, verdict in _EDITS:
            started = time.perf_counter()
            edit(file, old, new)
            if watching.next_result().verdict is not verdict:
                raise RuntimeError(f"The verdict after an edit was not {verdict}:\n{watching.output}")
            first.append(watching.answered_at - started)
            whole += [time.perf_counter() - started] * (verdict is Verdict.MATCH)
    return first, whole
