"""One engine on one case: start it, capture it and replay the capture."""

from __future__ import annotations

import re
from dataclasses import replace
from pathlib import Path

from difftest.case import Setup
from difftest.errors import CouldNotTest
from difftest.judge import Evidence, alignment
from difftest.judge.rule import EPSILON
from difftest.runner.bench import Bench
from difftest.runner.reference import Reference
from difftest.runner.started import launch_for, start
from difftest.trace import records
from difftest.trace.capture import Capture, Crash, Launch
from difftest.trace.plan import Plan
from difftest.trace.replay import Replay


class Trial:
    def __init__(self, bench: Bench, reference: Reference, setup: Setup, folder: Path) -> None:
        self.log = bench.log(reference.id, setup.name)
        self._bench, self._reference, self._setup, self._folder = bench, reference, setup, folder
        self._version: str | None = None

    def run(self) -> Evidence:
        launch = launch_for(self._reference, self._setup)
        capture, crash = self._capture(launch, "engine")
        if crash is not None and _speaks_of_dtype(crash, launch.dtype):
            crash = self._as_refusal(crash, launch)
        self._tell("replaying")
        return replace(gather(self._reference, capture, crash), version=self._version)

    def _tell(self, doing: str) -> None:
        self._bench.progress(f"{self._reference.id}: {self._setup.name}: {doing}")

    def _capture(self, launch: Launch, name: str) -> tuple[Capture, Crash | None]:
        reference = self._reference
        log = self.log if name == "engine" else self._bench.log(reference.id, f"{self._setup.name}-{name}")
        self._tell("starting" if name == "engine" else f"starting again, for {name}")
        with start(self._bench, reference, self._setup, launch, self._folder / name, log) as engine:
            self._version = engine.version
            self._tell(f"running {len(reference.plan.inputs)} inputs")
            return engine.capture(reference.plan_file), engine.crash

    def _as_refusal(self, crash: Crash, launch: Launch) -> Crash:
        """A crash that names the dtype, and goes away in another, is the engine declining that dtype."""
        others = [dtype for dtype in EPSILON if dtype != launch.dtype]
        working = [dtype for dtype in others if self._capture(replace(launch, dtype=dtype), dtype)[1] is None]
        if not working:
            return crash
        reason = f"{self._setup.engine} refuses {launch.dtype} for this model. Set dtype to {' or '.join(working)}."
        return replace(crash, kind="could-not-test", exception=f"{reason} {crash.exception}")


def gather(reference: Reference, capture: Capture, crash: Crash | None, plan_file: Path | None = None) -> Evidence:
    """Replay one job's capture. `plan_file` is the plan that it ran, if that is not the case's own."""
    evidence = Evidence(
        plan=reference.plan if plan_file is None else records.read(plan_file, Plan),
        config=reference.config,
        checkpoint=reference.findings,
        loaded=capture.loaded(),
        ready=capture.ready(),
        aligned=capture.aligned(),
        processed=capture.processed(),
        crash=crash,
        tolerance=reference.case.tolerance,
    )
    if not capture.step_files() and not any(capture.folder.glob("media-*")):
        return evidence
    try:
        evidence.replay = reference.replay(capture, (), plan_file)
        if evidence.plan.reference and (suspects := alignment.suspects(evidence)):
            second = reference.replay(capture, suspects, plan_file)
            evidence.misaligned = sorted(alignment.confirmed(evidence, second))
            if set(evidence.misaligned) == suspects:
                evidence.replay = second
            elif evidence.misaligned:
                evidence.replay = reference.replay(capture, evidence.misaligned, plan_file)
    except CouldNotTest as error:
        evidence.replay, evidence.crash = Replay(), crash or Crash(kind="could-not-test", exception=str(error))
    return evidence


def _speaks_of_dtype(crash: Crash, dtype: str) -> bool:
    deliberate = crash.kind == "raised" and (crash.source or "").startswith(("raise", "assert"))
    short = {"float32": "fp32", "float16": "fp16|half", "bfloat16": "bf16"}[dtype]
    return deliberate and bool(re.search(rf"\b({dtype}|{short}|dtype)\b", f"{crash.exception} {crash.source}", re.I))
