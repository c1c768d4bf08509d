"""What an engine leaves behind.

launch.json              how it was started
loaded-RANK.json         its model and weights, written before they are repacked
ready-RANK.json          its device and caches, written before the first request
inventory-RANK.json      all that its model holds, where two loaders are compared
crash-PID.json
job.json                 the requests of the current job; a started engine takes any number of jobs
JOB/processed.json       its own token ids for each input
JOB/media-N.safetensors  its processor's tensors for input N
JOB/aligned-RANK.json    which of its modules stands for each point
JOB/steps/RANK-STEP-PART.safetensors
"""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, TypeVar

from difftest.findings import Gap, Phase
from difftest.trace import records
from difftest.trace.parallel import Parallel
from difftest.trace.plan import ProcessorSetup

T = TypeVar("T")

ROW_KINDS = ("key", "value", "latent")
"""Cache kinds with one row a token. The others, ``conv`` and ``state``, are one tensor a request."""


@dataclass(kw_only=True)
class Launch:
    model: str
    dtype: str
    args: dict[str, Any] = field(default_factory=dict)
    patch: str | None = None
    parallel: Parallel = field(default_factory=Parallel)
    trust_remote_code: bool = False
    has_tokenizer: bool = True
    multimodal: bool = False
    images: bool = False
    max_length: int = 0
    max_images: int = 0
    max_batch: int = 2
    served: bool = False
    """With the engine's own defaults, and no hook but the one that applies `patch`."""
    inventory: bool = False
    chunk: int | None = None
    prefix_cache: bool = False
    cache_bytes: int = 0
    threads: int = 1
    default_loader_root: str | None = None
    """With another `load_format`: the root of a capture of the same set-up under the default loader."""


@dataclass(kw_only=True)
class Arrival:
    """What became of one checkpoint tensor."""

    numel: int
    dtype: str
    parameters: list[str] = field(default_factory=list)
    """The engine's names for where it went. Empty if it was skipped."""
    slices: list[str] = field(default_factory=list)
    """The same places with their indices, such as ``qkv_proj.weight[128:192]``."""
    read: dict[str, int] = field(default_factory=dict)
    """Each region of the tensor that the loader read -> its number of elements."""
    zero: bool = False
    changed: str | None = None
    """How the engine's copy differs from the values that the loader put there."""
    cast: str | None = None
    """The dtype that holds it, where that loses more than the run's dtype would."""


@dataclass(kw_only=True)
class Loaded:
    rank: int
    model_class: str
    model_file: str | None = None
    implementation: str = "native"
    arrivals: dict[str, Arrival] | None = None
    """None where the loader does not read tensors by their checkpoint names."""
    unwritten: dict[str, float] = field(default_factory=dict)
    """Parameter -> the share of it that the loader never wrote."""


@dataclass(kw_only=True)
class TensorSummary:
    dtype: str
    shape: list[int]
    checksum: int
    parameter: bool


@dataclass(kw_only=True)
class Inventory:
    tensors: dict[str, TensorSummary] = field(default_factory=dict)
    attributes: dict[str, list[str]] = field(default_factory=dict)


@dataclass(kw_only=True)
class CacheShape:
    layer: int
    kind: str
    allocated: list[int]
    expected: list[int] | None = None
    """What the built layer will read and write."""


@dataclass(kw_only=True)
class Ready:
    rank: int
    device: str
    attention_backend: str | None = None
    substitutes: list[str] = field(default_factory=list)
    caches: list[CacheShape] = field(default_factory=list)
    gaps: list[Gap] = field(default_factory=list)


@dataclass(kw_only=True)
class Aligned:
    modules: dict[str, str] = field(default_factory=dict)
    """Point -> the engine's module."""
    classes: dict[str, str] = field(default_factory=dict)
    """Point -> that module's class, file and line."""
    unaligned: dict[str, str] = field(default_factory=dict)
    """Point -> why no module stands for it."""
    blind: dict[str, str] = field(default_factory=dict)
    """Point -> why its output cannot be judged on this route."""
    settings: dict[str, Any] = field(default_factory=dict)
    """What the built modules use. See `trace.settings`."""


@dataclass(kw_only=True)
class Job:
    folder: str
    plan: str
    requests: dict[str, str]
    """Request id -> input name. Steps that serve none of these, such as a warm-up, are not recorded."""
    extension: dict[str, Any] | None = None
    """``{"function": "module:name", **arguments}``. Each rank calls ``function(probe, plan, aligned, **arguments)``
    once the job's taps are in place, and calls what that returns when the next job begins."""


@dataclass(kw_only=True)
class Processed:
    setup: ProcessorSetup = field(default_factory=ProcessorSetup)
    ids: dict[str, list[int]] = field(default_factory=dict)
    gaps: list[Gap] = field(default_factory=list)


@dataclass(kw_only=True)
class Span:
    """One request's rows in one step."""

    input: str
    row: int
    start: int
    """The position of its first row."""
    ids: list[int]
    """The ids that the model was fed. -1 stands for an engine's private id for a piece of an image."""
    used_slot: bool = False
    """Whether an earlier request had its slot in the engine."""


@dataclass(kw_only=True)
class StepPart:
    """The metadata of one file of a step. A step is written in parts, so that a crash loses little."""

    spans: list[Span]
    aliases: dict[str, str] = field(default_factory=dict)
    """Tensors that equal an earlier one of this step are stored once."""
    gaps: list[Gap] = field(default_factory=list)


@dataclass(kw_only=True)
class Crash:
    kind: Literal["raised", "hung", "killed", "could-not-test"] = "raised"
    during: Literal["load", "processor", "run"] = "load"
    time: float = 0.0
    exception: str
    exception_type: str | None = None
    cause: Literal["unreadable", "out-of-memory", "substitute"] | None = None
    """Where it is known: a private API that this release lacks, the OOM killer, or one of difftest's CPU kernels."""
    raised_as: str | None = None
    """The exception that reached the caller, where that wraps `exception`."""
    frame: str | None = None
    engine_frame: str | None = None
    source: str | None = None
    """The statement that raised."""
    module: str | None = None
    module_class: str | None = None
    module_tensors: list[str] = field(default_factory=list)
    """The checkpoint tensors that were loaded into `module`."""
    tensor: str | None = None
    """The checkpoint tensor that the loader had in hand."""
    shapes: dict[str, str] = field(default_factory=dict)
    attribute: str | None = None
    """The attribute whose absence raised."""
    phase: Phase | None = None
    input: str | None = None
    position: int | None = None


@dataclass(frozen=True)
class Capture:
    """One job of one started engine."""

    root: Path
    job: str = "run"

    @property
    def folder(self) -> Path:
        return self.root / self.job

    def loaded(self) -> list[Loaded]:
        return _read_all(self.root, "loaded-*.json", Loaded)

    def ready(self) -> list[Ready]:
        return _read_all(self.root, "ready-*.json", Ready)

    def inventories(self) -> list[Inventory]:
        return _read_all(self.root, "inventory-*.json", Inventory)

    def aligned(self) -> list[Aligned]:
        return _read_all(self.folder, "aligned-*.json", Aligned)

    def processed(self) -> Processed:
        return next(iter(_read_all(self.folder, "processed.json", Processed)), Processed())

    def crash(self) -> Crash | None:
        """The earliest, since one process's crash takes the others down."""
        return min(_read_all(self.root, "crash-*.json", Crash), key=lambda crash: crash.time, default=None)

    def media_file(self, index: int) -> Path:
        return self.folder / f"media-{index}.safetensors"

    def step_files(self) -> list[Path]:
        return sorted((self.folder / "steps").glob("[0-9]*.safetensors"))


def _read_all(folder: Path, pattern: str, kind: type[T]) -> list[T]:
    return [records.read(path, kind) for path in sorted(folder.glob(pattern), key=lambda path: (len(path.name), path))]
