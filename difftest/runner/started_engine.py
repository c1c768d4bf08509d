"""An engine that has been started once, and takes any number of jobs."""

from __future__ import annotations

import math
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from difftest.case import Setup
from difftest.runner.process.session import JobFailed, Session
from difftest.runner.reference_client import ReferenceClient
from difftest.runner.resources import MAKE_ROOM, Resources, threads
from difftest.trace import records
from difftest.trace.capture import ROW_KINDS, Capture, Crash, Launch

_MEBIBYTE = 1 << 20


class StartedEngine:
    """After a crash, `crash` says what happened, and further jobs do nothing."""

    def __init__(self, session: Session, root: Path, timeout: float) -> None:
        self.root = root
        self.crash: Crash | None = None
        self.version: str | None = None
        self._session, self._timeout = session, timeout

    def capture(self, plan_file: Path, job: str = "run", extension: dict[str, Any] | None = None) -> Capture:
        """Run the plan's inputs and record its points. See `Job.extension`."""
        self.call("capture", plan=plan_file, job=job, extension=extension)
        return Capture(self.root, job)

    def call(self, job: str, /, **arguments: Any) -> Any:
        if self.crash is None:
            try:
                return self._session.call(job, **arguments)
            except JobFailed as failure:
                self.crash = _full_disk(self.root, self._session.log) or _root_cause(Capture(self.root), failure.crash)
        return None

    def renew_timeout(self) -> None:
        self._session.limit(self._timeout)


@contextmanager
def start(
    resources: Resources, reference: ReferenceClient, setup: Setup, launch: Launch, root: Path, log: Path
) -> Iterator[StartedEngine]:
    """On a GPU, leave this before asking the reference for anything: the engine holds the device until then."""
    records.write(root / "launch.json", launch)
    reference.release_gpu()
    # A socket's path has to be short, so the engine's own temporary files do not go under `root`.
    with resources.scratch.folder() as scratch, resources.session(setup, log) as session:
        engine = StartedEngine(session, root, reference.case.timeout)
        engine.version = engine.call("version")
        engine.renew_timeout()
        engine.call("start", root=root, scratch=scratch)
        yield engine


def launch_for(reference: ReferenceClient, setup: Setup) -> Launch:
    case, plan = reference.case, reference.plan
    # Room for an engine whose processor makes more tokens of an image than the reference's does.
    longest = max(len(planned.all_ids) * (2 if planned.media else 1) for planned in plan.inputs)
    length = int(min(64 * math.ceil((longest + 16) / 64), plan.max_positions or math.inf))
    elements = [(kind, math.prod(shape)) for kinds in plan.cache_shapes.values() for kind, shape in kinds.items()]
    request = sum(size * (length + 256 if kind in ROW_KINDS else 4) for kind, size in elements)
    # An engine refuses to start unless one request of the length that it was given fits.
    per_token = sum(size for kind, size in elements if kind in ROW_KINDS)
    cache_bytes = max(32 * request, 6 * per_token * (setup.argument("context_length") or 0))
    return Launch(
        model=str(reference.checkpoint),
        dtype=plan.dtype,
        args=setup.args,
        patch=setup.patch,
        parallel=case.parallel,
        trust_remote_code=case.trust_remote_code,
        has_tokenizer=plan.has_tokenizer,
        multimodal=plan.multimodal,
        images=plan.images,
        max_length=length,
        max_images=max(len(planned.images) for planned in plan.inputs),
        # Few enough slots that the last requests get used ones.
        max_batch=max(2, min(16, sum(not (p.media or p.repeats) for p in plan.inputs) - 1)),
        chunk=plan.chunk,
        prefix_cache=any(planned.repeats for planned in plan.inputs),
        cache_bytes=max(64 * _MEBIBYTE, cache_bytes) if elements else 1024 * _MEBIBYTE,
        threads=threads(setup, case.parallel.ranks),
    )


def _full_disk(root: Path, log: Path) -> Crash | None:
    """With no room at all, an engine cannot even write down why it failed."""
    for folder, fix in ((root, MAKE_ROOM), (log.parent, "Free some space, or write the report elsewhere.")):
        if (disk := shutil.disk_usage(folder)).total and disk.free < _MEBIBYTE:
            return Crash(kind="could-not-test", exception=f"The disk of {folder} is full. {fix}")
    return None


def _root_cause(capture: Capture, seen: Crash) -> Crash:
    """What the process that ran the model wrote down, if it could. The session sees only the aftermath."""
    written = None if seen.cause == "out-of-memory" else capture.crash()
    # When a rank is killed, the others only write down that they lost it.
    if written is not None and not (seen.kind == "killed" and seen.frame):
        return replace(written, exception=written.exception or seen.exception)
    if seen.kind in ("hung", "killed") and capture.ready():
        return replace(seen, during="run")
    return seen
