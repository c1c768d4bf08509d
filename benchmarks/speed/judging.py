"""Time judging 1 GB of saved tensors, compared with reading them and with SGLang's comparator.

One engine's capture is compared with another's, as with ``reference: {engine: ...}``, because that exercises all of
judging without running a model. A replay reads, reassembles and measures its tensors with the same code. The timing
covers the reference's job from step files to replay.json, reading that file back, and `conclude`. All three
measurements find the files in the page cache, except in the row that says otherwise.
"""

from __future__ import annotations

import json
import os
import subprocess
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import psutil
import torch
from uv import find_uv_bin

from benchmarks.speed.rows import Row
from difftest import environments
from difftest.case import Setup
from difftest.findings import EngineResult, Verdict
from difftest.judge import Evidence, conclude
from difftest.observe.steps import Step
from difftest.reference import jobs
from difftest.runner.resources import threads
from difftest.trace import records
from difftest.trace.capture import Aligned, Capture, Span
from difftest.trace.plan import Plan, PlannedInput
from difftest.trace.replay import Replay

# The shapes of Mistral 7B in bfloat16, whose blocks in vLLM and SGLang return a branch and a residual.
_LAYERS, _WIDTH, _VOCABULARY = 32, 4096, 32_000
_STEPS = [224] * 4 + [1] * 8
_LOGIT_ROWS = 128
_BLOCKS = [f"model.layers.{layer}" for layer in range(_LAYERS)]
_SIDES = ("peer", "engine")
_REPEATS = 5

_COMPARATOR = """
import sys, time
sys.path.append(sys.argv[1])
from sglang.srt.debug_utils.comparator.entrypoint import parse_args, run
started = time.perf_counter()
code = run(parse_args(sys.argv[2:]))
print(time.perf_counter() - started, file=sys.stderr)
sys.exit(code)
"""


def measure(work: Path) -> Iterator[Row]:
    work = work.absolute() / "judging"
    cores = threads(Setup(name="reference", engine="hf"))
    torch.set_num_threads(cores)
    pairs = _write(work)
    files = [path for side in _SIDES for path in Capture(work / side).step_files()]
    size = sum(path.stat().st_size for path in files)

    def read() -> None:
        for path in files:
            path.read_bytes()

    # The two alternate, so that background load affects both equally.
    times = [(_seconds(read), _seconds(lambda: _judge(work, size))) for _ in range(_REPEATS)]
    reading, judging = (min(side) for side in zip(*times, strict=True))
    name = "Judging 1 GB of saved tensors"
    detail = f"{size / 1e9:.2f} GB in {len(files)} files; {cores} threads; the best of {_REPEATS}"
    yield Row(work=name, figure=judging, against="reading them", baseline=reading, unit="s", limit=3, detail=detail)
    times = [(_uncached(files, read), _uncached(files, lambda: _judge(work, size))) for _ in range(_REPEATS)]
    from_disk, judged = (min(side) for side in zip(*times, strict=True))
    yield Row(
        work="The same, not in the page cache",
        figure=judged,
        against="reading them",
        baseline=from_disk,
        unit="s",
        limit=3,
    )
    theirs, detail = _comparator(work, pairs), f"It compared all {pairs} pairs of tensors, and passed them"
    yield Row(
        work=name, figure=judging, against="SGLang's comparator", baseline=theirs, unit="s", limit=1, detail=detail
    )


def _seconds(action: Callable[[], None]) -> float:
    started = time.perf_counter()
    action()
    return time.perf_counter() - started


def _uncached(files: list[Path], action: Callable[[], None]) -> float:
    for path in files:
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    return _seconds(action)


def _judge(work: Path, size: int) -> None:
    before, capture = psutil.Process().io_counters().read_chars, Capture(work / "engine")
    jobs.measure(str(work), str(work / "plan.json"), str(capture.root), capture.job, [])
    replay = records.read(capture.folder / "replay.json", Replay)
    result = EngineResult(name="engine", engine="vllm", verdict=Verdict.ERROR)
    conclude(Evidence(plan=records.read(work / "plan.json", Plan), aligned=capture.aligned(), replay=replay), result)
    read = psutil.Process().io_counters().read_chars - before
    if result.verdict is not Verdict.MATCH or len(replay.series) != _LAYERS + 1 or read < size:
        raise RuntimeError(
            f"difftest read {read} of {size} bytes, and its verdict is {result.verdict}: {result.reason}"
        )


def _write(work: Path) -> int:
    """Write both sides as difftest's step files and as SGLang's dumps. Return the number of tensors per side."""
    ids, prompt = [*range(sum(_STEPS))], sum(rows for rows in _STEPS if rows > 1)
    planned = PlannedInput(name="long", ids=ids[:prompt], decode_ids=ids[prompt:])
    records.write(work / "plan.json", Plan(dtype="bfloat16", inputs=[planned], peer="sglang", layers=_LAYERS))
    for side in _SIDES:
        records.write(Capture(work / side).folder / "aligned-0.json", Aligned(modules={name: name for name in _BLOCKS}))
        (work / f"dump-{side}").mkdir(exist_ok=True)
    torch.manual_seed(0)
    count = 0
    for number, rows in enumerate(_STEPS):
        start = sum(_STEPS[:number])
        spans = [Span(input=planned.name, row=0, start=start, ids=ids[start : start + rows])]
        steps = [Step(Capture(work / side).folder / "steps" / f"000-{number:06}", spans, rows) for side in _SIDES]
        for key, exact, noise in _tensors(rows):
            count += 1
            for side, step in zip(_SIDES, steps, strict=True):
                tensor = (exact if side == "peer" else exact + noise * exact.roll(1, 1)).bfloat16()
                step.add(key, tensor)
                if key == "logits|all":
                    step.add("logits|all|rows", torch.linspace(0, rows - 1, len(tensor)).long())
                if not key.endswith("|out|0"):
                    step.flush()
                meta = {"step": number, "rank": 0, "dump_index": count, "name": key.replace("|", "-")}
                stem = "___".join(f"{tag}={value}" for tag, value in meta.items())
                torch.save({"value": tensor, "meta": meta}, work / f"dump-{side}" / f"{stem}.pt")
    return count


def _tensors(rows: int) -> Iterator[tuple[str, torch.Tensor, float]]:
    """Yield each tensor of a step: its key, its value, and the relative noise between the two sides."""
    for block in _BLOCKS:
        yield f"{block}|out|0", 0.3 * torch.randn(rows, _WIDTH), 0.012
        yield f"{block}|out.residual|0", torch.randn(rows, _WIDTH), 0.006
    yield "logits|all", torch.randn(min(rows, _LOGIT_ROWS), _VOCABULARY), 0.01


def _comparator(work: Path, pairs: int) -> float:
    """Time SGLang's comparator with default settings, in SGLang's interpreter. polars is installed separately."""
    python = environments.find(Setup(name="sglang", engine="sglang"), consent=lambda _: False, progress=print).python
    extra, report = work / "polars", work / "comparator.jsonl"
    subprocess.run([find_uv_bin(), "pip", "install", "-q", "--python", python, "--target", extra, "polars"], check=True)
    sides = ["--baseline-path", work / "dump-peer", "--target-path", work / "dump-engine", "--report-path", report]
    done = subprocess.run(
        [str(part) for part in (python, "-c", _COMPARATOR, extra, *sides)], capture_output=True, text=True
    )
    if done.returncode:
        raise RuntimeError(f"SGLang's comparator failed:\n{done.stdout[-2000:]}\n{done.stderr[-2000:]}")
    summary = json.loads(report.read_text(encoding="utf-8").splitlines()[-1])
    if (summary["total"], summary["passed"]) != (pairs, pairs):
        raise RuntimeError(f"SGLang's comparator did not pass all {pairs} pairs: {summary}")
    return float(done.stderr.split()[-1])
