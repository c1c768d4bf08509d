"""One engine on one case: start it, capture it, replay the capture and judge it."""

from __future__ import annotations

import math
import re
import tempfile
from dataclasses import replace
from pathlib import Path

from difftest.case import Setup
from difftest.errors import CouldNotTest
from difftest.findings import EngineResult, Stage, Verdict
from difftest.judge import Evidence, alignment, conclude, expect
from difftest.judge.rule import EPSILON
from difftest.judge.verdict import shortfall_of
from difftest.runner.bench import Bench, threads
from difftest.runner.reference import Reference
from difftest.runner.session import JobFailed
from difftest.trace import records
from difftest.trace.capture import Capture, Crash, Launch
from difftest.trace.replay import Replay

_MEBIBYTE = 1 << 20


class Trial:
    def __init__(self, bench: Bench, reference: Reference, setup: Setup, result: EngineResult) -> None:
        self._bench, self._reference, self._setup, self._result = bench, reference, setup, result
        self._case, self._plan = reference.case, reference.plan

    def run(self, folder: Path) -> None:
        result, reference = self._result, self._reference
        log = self._bench.log(reference.id, self._setup.name)
        result.log = str(log)
        launch = self._launch()
        capture, crash = self._capture(launch, folder / "engine", log)
        if crash is not None and _speaks_of_dtype(crash, launch.dtype):
            crash = self._as_refusal(crash, launch, folder)
        evidence = self._evidence(capture, crash)
        if capture.step_files() or any(capture.folder.glob("media-*")):
            self._replay(evidence, capture)
        _describe_engine(result, evidence)
        conclude(evidence, result)
        expect.apply(result, self._case.expect)
        if result.verdict is Verdict.EXPECTED and evidence.plan.reference and (why := shortfall_of(evidence, result)):
            if not any(finding.stage is Stage.PROCESSOR for finding in result.findings):
                result.verdict, result.reason = Verdict.ERROR, why

    def _tell(self, doing: str) -> None:
        self._bench.progress(f"{self._reference.id}: {self._setup.name}: {doing}")

    def _launch(self) -> Launch:
        case, plan = self._case, self._plan
        # Room for an engine whose processor makes more tokens of an image than the reference's does.
        longest = max(len(planned.all_ids) * (2 if planned.images else 1) for planned in plan.inputs)
        length = min(64 * math.ceil((longest + 16) / 64), plan.max_positions or math.inf)
        elements = [(kind, math.prod(shape)) for kinds in plan.cache_shapes.values() for kind, shape in kinds.items()]
        request = sum(size * (length + 256 if kind in ("key", "value") else 4) for kind, size in elements)
        return Launch(
            model=str(self._reference.checkpoint),
            dtype=plan.dtype,
            args=self._setup.args,
            patch=self._setup.patch,
            tensor_parallel=case.tensor_parallel,
            trust_remote_code=case.trust_remote_code,
            has_tokenizer=plan.has_tokenizer,
            multimodal=plan.multimodal,
            images=plan.images,
            max_length=int(length),
            max_images=max(len(planned.images) for planned in plan.inputs),
            cache_bytes=max(64 * _MEBIBYTE, 32 * request) if elements else 1024 * _MEBIBYTE,
            threads=threads(self._setup, case.tensor_parallel),
        )

    def _capture(self, launch: Launch, root: Path, log: Path) -> tuple[Capture, Crash | None]:
        capture = Capture(root)
        records.write(root / "launch.json", launch)
        self._reference.make_way()
        self._tell("starting")
        # A socket's path has to be short, so the engine's own temporary files do not go under `root`.
        with (
            tempfile.TemporaryDirectory(prefix="difftest-") as scratch,
            self._bench.session(self._setup, log) as session,
        ):
            try:
                self._result.version = session.call("version")
                session.limit(self._case.timeout)
                session.call("start", root=root, scratch=scratch)
                self._tell(f"running {len(self._plan.inputs)} inputs")
                session.call("capture", plan=self._reference.plan_file, job=capture.job)
            except JobFailed as failure:
                return capture, _root_cause(capture, failure.crash)
        return capture, None

    def _as_refusal(self, crash: Crash, launch: Launch, folder: Path) -> Crash:
        """A crash that names the dtype, and goes away in another, is the engine declining that dtype."""
        working = []
        for dtype in (dtype for dtype in EPSILON if dtype != launch.dtype):
            self._tell(f"trying {dtype}")
            log = self._bench.log(self._reference.id, f"{self._setup.name}-{dtype}")
            if self._capture(replace(launch, dtype=dtype), folder / dtype, log)[1] is None:
                working.append(dtype)
        if not working:
            return crash
        reason = f"{self._setup.engine} refuses {launch.dtype} for this model. It runs in {' and in '.join(working)}: set dtype."
        return replace(crash, kind="could-not-test", exception=f"{reason} {crash.exception}")

    def _evidence(self, capture: Capture, crash: Crash | None) -> Evidence:
        return Evidence(
            plan=self._plan,
            config=self._reference.config,
            checkpoint=self._reference.findings,
            loaded=capture.loaded(),
            ready=capture.ready(),
            aligned=capture.aligned(),
            processed=capture.processed(),
            crash=crash,
            tolerance=self._case.tolerance,
        )

    def _replay(self, evidence: Evidence, capture: Capture) -> None:
        self._tell("replaying")
        try:
            evidence.replay = self._reference.replay(capture)
            if self._plan.reference and (suspects := alignment.suspects(evidence)):
                self._tell("replaying again, to tell faults from differences of layout")
                second = self._reference.replay(capture, suspects)
                evidence.misaligned = alignment.confirmed(evidence, second)
                if evidence.misaligned:
                    same = evidence.misaligned == suspects
                    evidence.replay = second if same else self._reference.replay(capture, evidence.misaligned)
        except CouldNotTest as error:
            evidence.replay = Replay()
            evidence.crash = evidence.crash or Crash(kind="could-not-test", exception=str(error))


def _root_cause(capture: Capture, seen: Crash) -> Crash:
    """What the process that ran the model wrote down, if it could. The session sees only the aftermath."""
    written = capture.crash()
    if written is not None:
        return replace(written, exception=written.exception or seen.exception)
    if seen.kind in ("hung", "killed") and capture.ready():
        return replace(seen, during="run")
    return seen


def _speaks_of_dtype(crash: Crash, dtype: str) -> bool:
    deliberate = crash.kind == "raised" and (crash.source or "").startswith(("raise", "assert"))
    short = {"float32": "fp32", "float16": "fp16|half", "bfloat16": "bf16"}[dtype]
    return (
        deliberate and re.search(rf"\b({dtype}|{short}|dtype)\b", f"{crash.exception} {crash.source}", re.I) is not None
    )


def _describe_engine(result: EngineResult, evidence: Evidence) -> None:
    for loaded in evidence.loaded[:1]:
        result.implementation, result.model_class = loaded.implementation, loaded.model_class
        result.model_file = loaded.model_file
    for ready in evidence.ready[:1]:
        result.device, result.attention_backend = ready.device, ready.attention_backend
        result.substitutes = ready.substitutes
