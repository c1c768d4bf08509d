"""Start an engine once, and send it any number of jobs."""

from __future__ import annotations

import math
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from difftest.case import Setup
from difftest.runner.drafters import with_speculation
from difftest.runner.model_arguments import engine_args
from difftest.runner.process import unreported
from difftest.runner.process.session import JobFailed, Session
from difftest.runner.reference_client import ReferenceClient
from difftest.runner.resources import FREE_SPACE_HINT, Resources, threads
from difftest.trace import records
from difftest.trace.capture import CROSS_KINDS, ROW_KINDS, Capture, Crash, Launch, Workarounds
from difftest.trace.paths import ServingPath
from difftest.trace.plan import EngineLimits, PlannedInput

_MEBIBYTE = 1 << 20
_MOST_FRAMES = 32
"""The frames that vLLM takes from a video by default."""


class StartedEngine:
    """A running engine. After a crash, `crash` describes it and further jobs do nothing."""

    def __init__(self, session: Session, root: Path, timeout: float) -> None:
        self.root = root
        self.crash: Crash | None = None
        self.version: str | None = None
        self._session, self._timeout = session, timeout

    def capture(self, plan_file: Path, job: str = "run", extension: dict[str, Any] | None = None) -> Capture:
        """Run the plan's inputs and record its points. See `Job.extension`."""
        self.call("capture", plan=plan_file, job=job, extension=extension)
        return Capture(self.root, job)

    def limits(self) -> EngineLimits:
        return EngineLimits(**self.call("limits") or {})

    def workarounds(self) -> Workarounds:
        return records.build(Workarounds, self.call("workarounds") or {})

    def call(self, job: str, /, **arguments: Any) -> Any:
        """Run a job in the engine's session. Return its value, or None after a crash."""
        if self.crash is None:
            try:
                return self._session.call(job, **arguments)
            except JobFailed as failure:
                capture, log = Capture(self.root), self._session.log
                self.crash = _full_disk(self.root, log) or _root_cause(capture, failure.crash)
                self.crash = unreported.machine_fault(self.crash, capture, log) or self.crash
        return None

    def renew_timeout(self) -> None:
        self._session.limit(self._timeout)


@contextmanager
def start(
    resources: Resources, reference: ReferenceClient, setup: Setup, launch: Launch, root: Path, log: Path
) -> Iterator[StartedEngine]:
    """Start the engine. On a GPU, exit this context before calling the reference, which needs the same device."""
    reference.release_gpu()
    label = f"{reference.id}: {setup.name}: "
    with start_unplanned(resources, setup, launch, root, log, reference.case.timeout, label) as engine:
        yield engine


@contextmanager
def start_unplanned(
    resources: Resources, setup: Setup, launch: Launch, root: Path, log: Path, timeout: float, label: str = ""
) -> Iterator[StartedEngine]:
    """Start the engine without a reference. `label` begins each line of progress."""
    records.write(root / "launch.json", launch)
    # Socket paths have a length limit, so the engine's temporary files do not go under `root`.
    with resources.scratch.folder() as scratch, resources.session(setup, log) as session:
        session.show = lambda line: resources.progress(label + line)
        engine = StartedEngine(session, root, timeout)
        engine.version = engine.call("version")
        engine.renew_timeout()
        unknown = engine.call("unknown_architecture", model=launch.model) if launch.task != "generate" else None
        engine.call("start", root=root, scratch=scratch)
        if unknown and (crash := engine.crash) and crash.kind != "could-not-test" and not Capture(root).ready():
            reason = f'{setup.engine} does not serve {unknown} for the task "{launch.task}". {crash.exception}'
            engine.crash = replace(crash, kind="could-not-test", exception=reason)
        yield engine


def launch_for(reference: ReferenceClient, setup: Setup) -> Launch:
    """Return the launch settings, with the context length, batch size and KV cache sized for the plan's inputs."""
    case, plan = reference.case, reference.plan
    parallel = case.parallel_of(setup)
    stress = plan.stress
    inputs = [*plan.inputs, *(stress.images if stress else ())]
    longest = max(stress.longest if stress else 0, *map(_most_tokens, inputs))
    length = int(min(64 * math.ceil((longest + 16) / 64), plan.max_positions or math.inf))
    elements = [(kind, math.prod(shape)) for kinds in plan.cache_shapes.values() for kind, shape in kinds.items()]
    cross = plan.encoder_frames * sum(size for kind, size in elements if kind in CROSS_KINDS)
    elements = [(kind, size) for kind, size in elements if kind not in CROSS_KINDS]
    request = sum(size * (length + 256 if kind in ROW_KINDS else 4) for kind, size in elements)
    # An engine refuses to start unless its KV cache holds one request of the configured context length.
    per_token = sum(size for kind, size in elements if kind in ROW_KINDS)
    cache_bytes = max(32 * request, 6 * per_token * (setup.argument("context_length") or 0)) + 16 * cross
    is_causal = plan.pooling is None or plan.pooling.causal
    launch = Launch(
        model=str(reference.checkpoint),
        dtype=plan.dtype,
        args=engine_args(setup),
        patch=setup.patch,
        task=plan.task,
        pooling=plan.pooling,
        parallel=parallel,
        adapters=plan.adapters,
        trust_remote_code=case.trust_remote_code,
        has_tokenizer=plan.has_tokenizer,
        multimodal=plan.multimodal,
        media={kind: max(1, *(len(p.media_by_kind.get(kind, ())) for p in inputs)) for kind in plan.modalities},
        encoder_frames=plan.encoder_frames,
        max_length=length,
        # Fewer slots than requests, so that the last requests reuse a slot.
        max_batch=max(2, min(16, sum(not (p.media or p.repeats) for p in plan.inputs) - 1)),
        chunk=plan.chunk,
        # A pasted line keeps the engine's own choice for an encoder, which must not use a prefix cache.
        prefix_cache=any(planned.repeats for planned in plan.inputs) and (is_causal or setup.command is not None),
        cache_bytes=max(64 * _MEBIBYTE, cache_bytes) if elements else 1024 * _MEBIBYTE,
        threads=threads(setup, parallel.ranks),
    )
    launch = with_speculation(launch, reference, setup)
    if stress is None:
        return launch
    states = sum(size for kind, size in elements if kind not in ROW_KINDS)
    # The pool holds any one round, but not all of them, so the oldest entries of the prefix cache are evicted.
    first_rounds = stress.longest + min(4 * length, sum(len(p.all_ids) for p in plan.inputs if not p.media))
    pool = max(length + 64, first_rounds + 192, stress.batch * (stress.shortest + 20))
    return replace(
        launch,
        max_batch=stress.batch,
        chunk=stress.step if ServingPath.CHUNKS in stress.paths else None,
        prefix_cache=ServingPath.PREFIX in stress.paths,
        cache_bytes=launch.cache_bytes + 12 * stress.batch * states,
        pool_tokens=64 * math.ceil(pool / 64),
    )


def _most_tokens(planned: PlannedInput) -> int:
    """An engine's processor may expand an image into more tokens than the reference's, and take more frames."""
    frames = (min(video.reference.total, _MOST_FRAMES) / len(video.used) for video in planned.frames)
    return math.ceil(len(planned.all_ids) * max([2 if planned.media else 1, *frames]))


def with_context(launch: Launch, tokens: int) -> Launch:
    """Return the launch with a context length and a KV cache that hold a request of this many tokens."""
    if tokens <= launch.max_length:
        return launch
    cache_bytes = launch.cache_bytes * math.ceil(tokens / launch.max_length)
    pool = launch.pool_tokens and max(launch.pool_tokens, 64 * math.ceil(tokens / 64) + 64)
    return replace(launch, max_length=tokens, cache_bytes=cache_bytes, pool_tokens=pool)


def _full_disk(root: Path, log: Path) -> Crash | None:
    """Return a crash if a disk is full, since the engine then cannot record why it failed."""
    for folder, fix in ((root, FREE_SPACE_HINT), (log.parent, "Free some space, or write the report elsewhere.")):
        if (disk := shutil.disk_usage(folder)).total and disk.free < _MEBIBYTE:
            return Crash(kind="could-not-test", exception=f"The disk of {folder} is full. {fix}")
    return None


def _root_cause(capture: Capture, seen: Crash) -> Crash:
    """Prefer the crash that the model's process recorded to `seen`, which is only what the session observed."""
    written = None if seen.cause == "out-of-memory" else capture.crash()
    # When a rank is killed, the other ranks only record that they lost it.
    if written is not None and not (seen.kind == "killed" and seen.frame):
        return replace(written, exception=written.exception or seen.exception)
    if seen.kind in ("hung", "killed") and capture.ready():
        return replace(seen, during="run")
    return seen
