"""The engine under test. It starts on demand, and keeps running between jobs unless the reference needs its GPU."""

from __future__ import annotations

import dataclasses
import shutil
import tempfile
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from difftest.case import Setup
from difftest.environments import devices
from difftest.judge import Evidence
from difftest.runner import unsupported, videos
from difftest.runner.engine_run import EngineRun
from difftest.runner.extra import default_loader
from difftest.runner.live_update import LiveUpdate, on_first_checkpoint
from difftest.runner.options import RunOptions
from difftest.runner.reference_client import ReferenceClient
from difftest.runner.resources import Resources
from difftest.runner.started_engine import StartedEngine, launch_for, start
from difftest.trace.capture import Capture, Crash, Launch
from difftest.trace.submodules import RecordSpec

_EXTENSION = "difftest.observe.submodules.extension:install"


@dataclass(frozen=True)
class JobResult:
    capture: Capture
    crash: Crash | None
    plan_file: Path


class Engine:
    def __init__(self, resources: Resources, reference: ReferenceClient, setup: Setup) -> None:
        self.starts = self.trace_bytes = 0
        self.version: str | None = None
        self.log = resources.log(reference.id, setup.name)
        self.folder = Path(tempfile.mkdtemp(dir=reference.scratch))
        self.uses_gpu = devices.gpu_count(setup.env) > 0
        self.parallel = reference.case.parallel_of(setup)
        self.other_loader = default_loader.applies(setup)
        self._resources, self._reference, self._setup = resources, reference, setup
        self._open = ExitStack()
        self._started: StartedEngine | None = None
        self._default_root: Path | None = None
        self._jobs = 0

    def run(self, spec: RecordSpec, plan_file: Path | None = None) -> JobResult:
        """Run one job that records what `spec` specifies. The default plan is the case's."""
        engine, plan_file = self._running(), plan_file or self._reference.plan_file
        self._jobs += 1
        engine.renew_timeout()
        extension = {"function": _EXTENSION, "watch": dataclasses.asdict(spec)}
        capture = engine.capture(plan_file, f"job-{self._jobs}", extension)
        self.trace_bytes += sum(path.stat().st_size for path in capture.step_files())
        if engine.crash is not None:
            self.stop()
        return JobResult(capture, engine.crash, plan_file)

    def full_trace(self) -> Evidence:
        """Capture and replay everything with the code of `difftest run`, in a newly started engine."""
        self.stop()
        self.starts += 1
        with tempfile.TemporaryDirectory(dir=self.folder) as folder:
            evidence = EngineRun(self._resources, self._reference, self._setup, Path(folder)).run(RunOptions())
            self.trace_bytes += sum(path.stat().st_size for path in Path(folder).rglob("*.safetensors"))
        return evidence

    def release_gpu(self) -> None:
        """Stop the engine if it uses a GPU. Call this before each job of the reference, which needs the same GPU."""
        if self.uses_gpu:
            self.stop()

    def delete_capture(self, job: JobResult) -> None:
        shutil.rmtree(job.capture.folder, ignore_errors=True)

    def stop(self) -> None:
        self._started = None
        self._open.close()

    def close(self) -> None:
        self.stop()
        shutil.rmtree(self.folder, ignore_errors=True)

    def _running(self) -> StartedEngine:
        if self._started is None:
            unsupported.refuse(self._setup, self._reference.plan, self.parallel)
            launch = launch_for(self._reference, self._setup)
            if self.other_loader:  # provenance can only be traced under the default loader
                self._default_root = self._default_root or self._start(default_loader.without_loader_args(launch)).root
                launch.default_loader_root = str(self._default_root)
            self._started = self._start(launch := on_first_checkpoint(launch, self._reference))
            if launch.reload is not None:
                LiveUpdate(self._started, self._reference.plan, launch).run_and_update()
            videos.adopt_frames(self._reference, self._setup, self._started)
            self.version = self._started.version or self.version
        return self._started

    def _start(self, launch: Launch) -> StartedEngine:
        self.stop()
        self.starts += 1
        self._resources.progress(f"{self._reference.id}: {self._setup.name}: starting")
        root = self.folder / f"start-{self.starts}"
        return self._open.enter_context(start(self._resources, self._reference, self._setup, launch, root, self.log))
