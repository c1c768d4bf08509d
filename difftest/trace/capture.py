"""The files that an engine writes during a run, and their records.

launch.json              the engine's launch options
loaded-RANK.json         its model and weights, written before they are repacked
ready-RANK.json          its device and caches, written before the first request
drafter-RANK.json        its drafter's weights, under speculative decoding
inventory-RANK.json      all its tensors and attributes, when two loaders are compared
config-reads-RANK.json   the config keys that it has read
changed-RANK.safetensors its weights that changed after loading
lora-RANK.json           what it held in each LoRA adapter's slot
crash-PID.json
job.json                 the requests of the current job; a started engine takes any number of jobs
JOB/plan.json            the plan with the stress workload, if there is one
JOB/processed.json       its tokenizer's ids for each input
JOB/media-N.safetensors  its processor's tensors for input N
JOB/pooled-N.safetensors its output for input N, if the model pools
JOB/aligned-RANK.json    its module for each point
JOB/steps/RANK-STEP-PART.safetensors
"""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, TypeVar

from difftest.findings import Gap, Phase
from difftest.trace import records
from difftest.trace.lora import LoadedAdapters, LoraAdapter
from difftest.trace.parallel import Parallel
from difftest.trace.plan import ProcessorSetup
from difftest.trace.pooling import Pooling
from difftest.trace.rounding import Kernel, QuantisedCache
from difftest.trace.speculation import Speculation
from difftest.trace.task import Task

T = TypeVar("T")

ROW_KINDS = ("key", "value", "latent")
"""The cache kinds with one row per token. The others, ``conv`` and ``state``, have one tensor per request."""
CROSS_KINDS = ("cross-key", "cross-value")
"""The caches of cross-attention, with one row per frame of the encoder's output."""


@dataclass(kw_only=True)
class Launch:
    """The options with which an engine is started."""

    model: str
    dtype: str
    args: dict[str, Any] = field(default_factory=dict)
    patch: str | None = None
    task: Task = "generate"
    pooling: Pooling | None = None
    parallel: Parallel = field(default_factory=Parallel)
    adapters: list[LoraAdapter] = field(default_factory=list)
    speculation: Speculation | None = None
    reload: str | None = None
    """The checkpoint that the running engine will be updated to."""
    trust_remote_code: bool = False
    has_tokenizer: bool = True
    multimodal: bool = False
    media: dict[str, int] = field(default_factory=dict)
    """Each kind of media that is tested -> the most files of it in a request, which is at least 1."""
    encoder_frames: int = 0
    """For a model with an encoder and a decoder, the rows that each request takes in the cross-attention cache."""
    max_length: int = 0
    max_batch: int = 2
    served: bool = False
    """Whether this is the served run: the engine's defaults, and no hook except the one that applies `patch`."""
    single_requests: bool = False
    """Whether a served run gets only unrelated requests, one at a time. It then needs no batches or prefix cache."""
    server: dict[str, Any] | None = None
    """If this starts the engine's OpenAI-compatible server: the arguments that only the server takes."""
    inventory: bool = False
    chunk: int | None = None
    prefix_cache: bool = False
    cache_bytes: int = 0
    pool_tokens: int | None = None
    """For the stress workload, the size of a KV cache that holds its widest batch, but not all its requests."""
    threads: int = 1
    default_loader_root: str | None = None
    """With a non-default `load_format`, the root of a capture of the same setup under the default loader."""


@dataclass(kw_only=True)
class Workarounds:
    """What difftest changed in a started engine's setup to avoid a problem. See `engines.workarounds`."""

    notes: list[str] = field(default_factory=list)
    gaps: list[Gap] = field(default_factory=list)


@dataclass(kw_only=True)
class Arrival:
    """The record of how the engine loaded one checkpoint tensor."""

    numel: int
    dtype: str
    parameters: list[str] = field(default_factory=list)
    """The engine's parameters that it was loaded into. Empty if it was skipped."""
    slices: list[str] = field(default_factory=list)
    """The same parameters with their indices, such as ``qkv_proj.weight[128:192]``."""
    read: dict[str, int] = field(default_factory=dict)
    """Each region of the tensor that the loader read -> its number of elements."""
    zero: bool = False
    ascending: bool = False
    """Whether it is a vector of integers in order, such as a `g_idx` that reorders nothing."""
    changed: str | None = None
    """How the engine's copy differs from the values that the loader put there."""
    cast: str | None = None
    """The dtype in which the engine stores it, if that loses more precision than the run's dtype would."""


@dataclass(kw_only=True)
class FilesRead:
    """The weight files that each side read."""

    engine: list[str]
    reference: list[str]
    from_others: dict[str, str]
    """Checkpoint tensor -> the file that the engine last took it from, if the reference does not read that file."""


@dataclass(kw_only=True)
class Loaded:
    """One rank's model after its weights were loaded."""

    rank: int
    model_class: str
    model_file: str | None = None
    rotary: list[str] = field(default_factory=list)
    """The class, file and line of each kind of rotary embedding in the model."""
    implementation: str = "native"
    arrivals: dict[str, Arrival] | None = None
    """Checkpoint tensor -> how it was loaded. None if the loader does not read tensors by their checkpoint names."""
    unwritten: dict[str, float] = field(default_factory=dict)
    """Parameter -> the share of it that the loader never wrote."""
    files: FilesRead | None = None
    """Set only if the engine read a file that transformers does not."""


@dataclass(kw_only=True)
class ConfigReads:
    keys: list[str]


@dataclass(kw_only=True)
class TensorSummary:
    dtype: str
    shape: list[int]
    checksum: int
    parameter: bool


@dataclass(kw_only=True)
class Inventory:
    """The tensors and attributes of one rank's model, for comparing two loaders."""

    tensors: dict[str, TensorSummary] = field(default_factory=dict)
    attributes: dict[str, list[str]] = field(default_factory=dict)


@dataclass(kw_only=True)
class CacheShape:
    layer: int
    kind: str
    allocated: list[int]
    expected: list[int] | None = None
    """The shape that the built layer will read and write."""


@dataclass(kw_only=True)
class Ready:
    """One rank's device, attention backend and caches, before the first request."""

    rank: int
    device: str
    attention_backend: str | None = None
    substitutes: list[str] = field(default_factory=list)
    caches: list[CacheShape] = field(default_factory=list)
    gaps: list[Gap] = field(default_factory=list)


@dataclass(kw_only=True)
class Aligned:
    """One rank's alignment: the engine's module for each point."""

    modules: dict[str, str] = field(default_factory=dict)
    """Point -> the engine's module."""
    classes: dict[str, str] = field(default_factory=dict)
    """Point -> that module's class, file and line."""
    rotary: dict[str, str] = field(default_factory=dict)
    """Point -> the class, file and line of the rotary embedding that its module holds."""
    unaligned: dict[str, str] = field(default_factory=dict)
    """Point -> why none of the engine's modules corresponds to it."""
    blind: dict[str, str] = field(default_factory=dict)
    """Point -> why its output cannot be judged on this route."""
    kernels: list[Kernel] = field(default_factory=list)
    quantised_caches: list[QuantisedCache] = field(default_factory=list)
    settings: dict[str, Any] = field(default_factory=dict)
    """The settings that the built modules use. See `trace.settings`."""
    experts: dict[str, list[int]] = field(default_factory=dict)
    """Under expert parallelism, point -> for each of its experts, the slot in which this rank runs it, or -1."""


@dataclass(kw_only=True)
class Job:
    """A set of requests for a started engine to record."""

    folder: str
    plan: str
    requests: dict[str, str]
    """Request id -> input name. Steps that serve none of these, such as a warm-up, are not recorded."""
    extension: dict[str, Any] | None = None
    """Extra instrumentation, as ``{"function": "module:name", **arguments}``.

    Each rank calls ``function(probe, plan, aligned, **arguments)`` once the job's hooks are installed. It calls the
    returned function when the next job begins.
    """


@dataclass(kw_only=True)
class Processed:
    """The output of the engine's tokenizer and processor."""

    setup: ProcessorSetup = field(default_factory=ProcessorSetup)
    ids: dict[str, list[int]] = field(default_factory=dict)
    refused: list[str] = field(default_factory=list)
    """The inputs of `Plan.too_long` that it rejected."""
    gaps: list[Gap] = field(default_factory=list)


@dataclass(kw_only=True)
class Span:
    """One request's rows in one step."""

    input: str
    row: int
    start: int
    """The position of its first row."""
    ids: list[int]
    """The ids that the model was fed. An engine's private id for an image token is stored as -1."""
    used_slot: bool = False
    """Whether an earlier request used the same slot in the engine."""
    parents: list[int] | None = None
    """In a verify step, the tree of the rows. See `trace.speculation`."""


@dataclass(kw_only=True)
class StepPart:
    """The metadata of one file of a step. A step is written in parts, so that a crash loses little."""

    spans: list[Span]
    aliases: dict[str, str] = field(default_factory=dict)
    """Key -> the key of an earlier, equal tensor of this step. Equal tensors are stored once."""
    gaps: list[Gap] = field(default_factory=list)


@dataclass(kw_only=True)
class Crash:
    """The failure of one engine process, and what it was doing at the time."""

    kind: Literal["raised", "hung", "killed", "could-not-test"] = "raised"
    during: Literal["load", "processor", "run", "output", "reload", "sleep"] = "load"
    time: float = 0.0
    exception: str
    exception_type: str | None = None
    cause: Literal["unreadable", "out-of-memory", "substitute", "invalid-request", "refused-dtype"] | None = None
    """The cause, if known: a private API that this release lacks, the OOM killer, one of difftest's CPU kernels, the
    engine's validation of a request, or its lack of float32 kernels on a GPU."""
    raised_as: str | None = None
    """The exception that reached the caller, if it wraps `exception`."""
    frame: str | None = None
    engine_frame: str | None = None
    source: str | None = None
    """The statement that raised."""
    module: str | None = None
    module_class: str | None = None
    module_tensors: list[str] = field(default_factory=list)
    """The checkpoint tensors that were loaded into `module`."""
    tensor: str | None = None
    """The checkpoint tensor that was being loaded."""
    shapes: dict[str, str] = field(default_factory=dict)
    attribute: str | None = None
    """The missing attribute that caused the exception."""
    phase: Phase | None = None
    input: str | None = None
    position: int | None = None

    @property
    def after_capture(self) -> bool:
        """Whether the engine had run all of the plan's inputs before it."""
        return self.during in ("output", "sleep")

    @property
    def names_a_dtype(self) -> bool:
        names = r"\b(dtype|b?float(16|32)?|[bf][fp]16|fp32|half)\b"
        return bool(re.search(names, f"{self.exception} {self.source}", re.I))

    @property
    def deliberate(self) -> bool:
        """Whether an explicit check raised it."""
        return (self.source or "").startswith(("raise", "assert"))


@dataclass(frozen=True)
class Capture:
    """The files of one job of one started engine."""

    root: Path
    job: str = "run"

    @property
    def folder(self) -> Path:
        return self.root / self.job

    @property
    def plan_file(self) -> Path:
        return self.folder / "plan.json"

    def parallel(self) -> Parallel:
        return next((launch.parallel for launch in _read_all(self.root, "launch.json", Launch)), Parallel())

    def loaded(self) -> list[Loaded]:
        return _read_all(self.root, "loaded-*.json", Loaded)

    def loaded_adapters(self) -> list[LoadedAdapters]:
        return _read_all(self.root, "lora-*.json", LoadedAdapters)

    def speculation(self) -> Speculation | None:
        return next((launch.speculation for launch in _read_all(self.root, "launch.json", Launch)), None)

    def drafters(self) -> list[Loaded]:
        return _read_all(self.root, "drafter-*.json", Loaded)

    def ready(self) -> list[Ready]:
        return _read_all(self.root, "ready-*.json", Ready)

    def config_reads(self) -> set[str] | None:
        """Return the config keys that any rank has read, or None if they were not recorded."""
        ranks = _read_all(self.root, "config-reads-*.json", ConfigReads)
        return {key for rank in ranks for key in rank.keys} if ranks else None

    def inventories(self) -> list[Inventory]:
        return _read_all(self.root, "inventory-*.json", Inventory)

    def aligned(self) -> list[Aligned]:
        return _read_all(self.folder, "aligned-*.json", Aligned)

    def processed(self) -> Processed:
        return next(iter(_read_all(self.folder, "processed.json", Processed)), Processed())

    def crash(self) -> Crash | None:
        """Return the earliest crash, since one process's crash brings down the others."""
        return min(_read_all(self.root, "crash-*.json", Crash), key=lambda crash: crash.time, default=None)

    def media_file(self, index: int) -> Path:
        return self.folder / f"media-{index}.safetensors"

    def pooled_file(self, index: int) -> Path:
        return self.folder / f"pooled-{index}.safetensors"

    def step_files(self) -> list[Path]:
        return sorted((self.folder / "steps").glob("[0-9]*.safetensors"))


def _read_all(folder: Path, pattern: str, kind: type[T]) -> list[T]:
    return [records.read(path, kind) for path in sorted(folder.glob(pattern), key=lambda path: (len(path.name), path))]
