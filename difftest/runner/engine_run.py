"""Run one engine on one case: start it, capture it and replay the capture."""

from __future__ import annotations

import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from difftest.case import Setup
from difftest.environments import devices
from difftest.errors import CouldNotTest, RefusedDtype
from difftest.findings import EngineResult, Finding, Verdict
from difftest.judge import Evidence, alignment, reload, verdict
from difftest.judge.rule import EPSILON
from difftest.observe import reads
from difftest.reference.replicas import with_replicas
from difftest.reference.stress import with_stress
from difftest.runner import controls, extra, second_checkpoint, unsupported, videos
from difftest.runner.extra.base import ExtraRun
from difftest.runner.extra.reload import ReloadRun
from difftest.runner.options import RunOptions
from difftest.runner.reference_client import ReferenceClient
from difftest.runner.resources import Resources
from difftest.runner.started_engine import StartedEngine, launch_for, start
from difftest.trace import records
from difftest.trace.budget import in_gigabytes
from difftest.trace.capture import Capture, Crash, Launch, Workarounds
from difftest.trace.plan import Plan
from difftest.trace.replay import Replay

_MAIN = "engine"


class EngineRun:
    def __init__(self, resources: Resources, reference: ReferenceClient, setup: Setup, folder: Path) -> None:
        self.log = resources.log(reference.id, setup.name)
        self._resources, self._reference, self._setup, self._folder = resources, reference, setup, folder
        self.reads: set[str] = set()
        """The files that the engine opened after its patch was loaded."""
        self._version: str | None = None
        self._workarounds: list[Workarounds] = []

    def run(self, options: RunOptions) -> Evidence:
        """Do the main run and any extra runs, and return the evidence for the judge."""
        case, setup = self._reference.case, self._setup
        if options.served and (task := self._reference.plan.task) != "generate":
            raise CouldNotTest(f'--served compares the log-probabilities of text, and the task is "{task}". Remove it.')
        second_checkpoint.refuse_setup(case, setup, options)
        evidence = self._run(kinds := extra.needed(case, setup, options), options)
        if evidence.reload is not None and reload.needs_cold_run(evidence, self._errors(evidence)):
            (folder := self._folder / "cold").mkdir()
            cold = EngineRun(
                self._resources, self._reference, setup.model_copy(update={"name": f"{setup.name}=cold"}), folder
            )
            evidence.reload.cold_findings = self._errors(cold._run([k for k in kinds if k is not ReloadRun], options))
        return evidence

    def _errors(self, evidence: Evidence) -> list[Finding]:
        verdict.conclude(evidence, result := EngineResult(name="", engine=self._setup.engine, verdict=Verdict.ERROR))
        return [finding for finding in result.findings if finding.severity == "error"]

    def _run(self, kinds: list[type[ExtraRun]], options: RunOptions) -> Evidence:
        reference, launch = self._reference, launch_for(self._reference, self._setup)
        extras = [kind(reference, self._setup, self._folder, self._start) for kind in kinds]
        unsupported.refuse(self._setup, reference.plan, reference.case.parallel_of(self._setup))
        self._require_disk_space(captures=1 + sum(run.captures for run in extras))
        for run in extras:
            launch = run.before(launch)
        with self._start(launch, _MAIN) as engine:
            for run in extras:
                run.started(engine)
            plan_file = self._plan_for(engine)
            self.capture = capture = engine.capture(plan_file or reference.plan_file)
            for run in extras:
                run.during(engine)
        crash = engine.crash
        if crash is not None and _may_be_dtype_refusal(crash) and not any(run.proves_dtype for run in extras):
            crash = self._as_refusal(crash, launch)
        if crash is not None and crash.cause == "refused-dtype":
            raise RefusedDtype(crash.exception)
        if crash is not None and not any(finding.severity == "error" for finding in reference.findings):
            crash = controls.checked(crash, launch, capture, self._start)
            crash = controls.refused_input(crash, reference.case, launch)
        self._progress("replaying")
        evidence = gather(reference, capture, crash, plan_file, options.gated)
        inherited = [name for name in os.environ if name.startswith(("VLLM_", "SGL"))]
        names = sorted({*self._setup.args, *self._setup.env, *inherited})
        evidence = replace(evidence, version=self._version, has_args=bool(self._setup.args), options=names)
        for run in extras:
            run.after(evidence, capture)
        evidence.replay.notes += reference.notes
        for applied in self._workarounds:
            evidence.replay.notes += applied.notes
            evidence.replay.gaps += applied.gaps
        if (crash := evidence.crash) is not None and crash.cause == "unreadable":
            evidence.crash = replace(crash, exception=f"{crash.exception} --served compares its logits alone.")
        return evidence

    def run_as_reference(self) -> None:
        """Capture this engine into the reference's folder, so that the other engines can be compared with it."""
        reference, engine = self._reference, self._setup.engine
        unsupported.refuse(self._setup, reference.plan, reference.case.parallel_of(self._setup))
        self._require_disk_space(captures=2)
        launch = replace(launch_for(reference, self._setup), model=str(reference.as_configured))
        with self._start(launch, "peer") as started:
            videos.adopt_frames(reference, self._setup, started)
            capture, crash = started.capture(reference.plan_file), started.crash
        if crash is not None:
            raise CouldNotTest(f"The reference, {engine}, failed: {crash.exception} See {self._resources.logs}")
        reference.plan.peer, reference.peer_ids = f"{engine} {self._version}", capture.processed().ids
        reference.opened_files |= self.reads
        records.write(reference.plan_file, reference.plan)

    def _plan_for(self, engine: StartedEngine) -> Path | None:
        """Write the plan with the engine's frames, the stress workload and the replicas' inputs, if it has any."""
        plan, replicas = self._reference.plan, self._reference.case.parallel_of(self._setup).data
        plan = videos.with_engine_frames(self._reference, self._setup, engine, plan)
        if plan is self._reference.plan and plan.stress is None and replicas == 1:
            return None
        plan = plan if plan.stress is None else with_stress(plan, engine.limits())
        records.write(plan_file := Capture(engine.root).plan_file, with_replicas(plan, replicas))
        return plan_file

    def _require_disk_space(self, captures: int) -> None:
        """Fail if the captures do not fit. Capturing less would make a case's meaning depend on the machine."""
        needed, free = captures * self._reference.plan.disk_bytes, shutil.disk_usage(self._folder).free
        if needed > free:
            raise CouldNotTest(
                f"The run needs about {in_gigabytes(needed)} of disk, and {self._resources.scratch.root.parent} has "
                f"{in_gigabytes(free)} free. Free some, point TMPDIR at a larger disk, or lower the case's disk_budget."
            )

    def _progress(self, doing: str) -> None:
        self._resources.progress(f"{self._reference.id}: {self._setup.name}: {doing}")

    @contextmanager
    def _start(self, launch: Launch, name: str) -> Iterator[StartedEngine]:
        reference = self._reference
        log = self.log if name == _MAIN else self._resources.log(reference.id, f"{self._setup.name}={name}")
        self._progress("starting" if name == _MAIN else f"starting ({name})")
        with start(self._resources, reference, self._setup, launch, self._folder / name, log) as engine:
            self._version = engine.version
            if name in (_MAIN, "served", "server"):  # the other runs only explain a result
                self._workarounds.append(engine.workarounds())
            self._progress(f"running {len(reference.plan.inputs)} inputs")
            yield engine
        self.reads |= reads.take(log)

    def _capture(self, launch: Launch, name: str) -> tuple[Capture, Crash | None]:
        with self._start(launch, name) as engine:
            return engine.capture(self._reference.plan_file), engine.crash

    def _as_refusal(self, crash: Crash, launch: Launch) -> Crash:
        """Rerun in the other dtypes. If one works, report `crash` as the engine refusing the case's dtype."""
        others = [dtype for dtype in EPSILON if dtype != launch.dtype]
        working = [dtype for dtype in others if self._capture(replace(launch, dtype=dtype), dtype)[1] is None]
        if not working:
            return crash
        reason = f"{self._setup.engine} refuses {launch.dtype} for this model. Set dtype to {' or '.join(working)}."
        crash = replace(crash, kind="could-not-test", exception=f"{reason} {crash.exception}")
        # Few GPU kernels take float32, so a case in float32 that runs on a CPU is not wrong for it.
        skips = launch.dtype == "float32" and devices.gpu_count(self._setup.env)
        return replace(crash, cause="refused-dtype") if skips else crash


def gather(
    reference: ReferenceClient,
    capture: Capture,
    crash: Crash | None,
    plan_file: Path | None = None,
    gated: bool = False,
) -> Evidence:
    """Replay one job's capture and return the evidence.

    `plan_file` is the plan that the job ran, if it differs from the case's plan. Points that may mean something else in
    the engine are left out of a second replay, and those that it confirms become `Evidence.misaligned`.
    """
    plan = reference.plan if plan_file is None else records.read(plan_file, Plan)
    evidence = Evidence(
        plan=replace(plan, other_weights=reference.plan.other_weights),
        config=reference.config,
        checkpoint=reference.findings,
        parallel=capture.parallel(),
        loaded=capture.loaded(),
        speculation=capture.speculation(),
        drafters=capture.drafters(),
        loaded_adapters=capture.loaded_adapters(),
        ready=capture.ready(),
        aligned=capture.aligned(),
        processed=capture.processed(),
        crash=crash,
        tolerance=reference.case.tolerance,
        peer_ids=reference.peer_ids,
    )
    if not capture.step_files() and not any(capture.folder.glob("media-*")):
        return evidence
    try:
        evidence.replay = reference.replay(capture, (), plan_file)
        if plan_file and plan.stress and plan.stress.selected is None:  # every later replay takes the same inputs
            plan.stress.selected = [p.name for p in plan.inputs if p.group and p.name not in evidence.replay.screened]
            records.write(plan_file, plan)
        if evidence.plan.reference and (suspects := alignment.suspects(evidence)):
            second = reference.replay(capture, suspects, plan_file)
            evidence.misaligned = sorted(alignment.confirmed(evidence, second))
            if set(evidence.misaligned) == suspects:
                evidence.replay = second
            elif evidence.misaligned:
                evidence.replay = reference.replay(capture, evidence.misaligned, plan_file)
        if plan_file and plan.stress and verdict.needs_full_replay(evidence, reference.case, gated):
            plan.stress.selected = [planned.name for planned in plan.inputs if planned.group]
            records.write(plan_file, plan)
            evidence.replay = reference.replay(capture, evidence.misaligned, plan_file)
    except CouldNotTest as error:
        evidence.replay, evidence.crash = Replay(), crash or Crash(kind="could-not-test", exception=str(error))
    return evidence


def _may_be_dtype_refusal(crash: Crash) -> bool:
    """Return whether the crash names a dtype and is an explicit check or a kernel's "not supported" error.

    A dtype mismatch between two tensors of one operation is a fault, not a refusal.
    """
    declines = crash.deliberate or re.search(r"support|not implemented for", crash.exception, re.I)
    return bool(crash.kind == "raised" and declines and crash.names_a_dtype)
