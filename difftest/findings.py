"""The results of a run: findings, gaps in coverage and verdicts. ``report.json`` stores these records."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any, Literal

from difftest.errors import ExitCode


class Stage(StrEnum):
    """The stages of the comparison, in the order in which they are reported."""

    CHECKPOINT = "checkpoint"
    PROCESSOR = "processor"
    LOAD = "load"
    SETTINGS = "settings"
    WEIGHTS = "weights"
    ACTIVATIONS = "activations"
    CACHE = "cache"
    LOGITS = "logits"
    OUTPUT = "output"


class Verdict(StrEnum):
    """The outcome of one engine on one case and dtype."""

    MATCH = "match"
    EXPECTED = "expected"
    SKIPPED = "skipped"
    DIVERGED = "diverged"
    CRASHED = "crashed"
    ERROR = "error"


class Code(StrEnum):
    """The kinds of finding. Reports and baselines store these values.

    The settings stage uses the values of `trace.settings.Setting` instead. docs/finding-codes.md explains each one.
    """

    # Checkpoint: files
    MISSING_CONFIG = "missing-config"
    INVALID_CONFIG = "invalid-config"
    INVALID_JSON = "invalid-json"
    LFS_POINTER = "lfs-pointer"
    UNREADABLE_FILE = "unreadable-file"
    DAMAGED_FILE = "damaged-file"
    TRUNCATED_FILE = "truncated-file"
    MISSING_WEIGHTS = "missing-weights"
    MISSING_INDEX = "missing-index"
    INVALID_INDEX = "invalid-index"
    MISSING_SHARD = "missing-shard"
    INDEX_MISMATCH = "index-mismatch"
    UNLISTED_SHARD = "unlisted-shard"
    DUPLICATE_TENSOR = "duplicate-tensor"
    COMPETING_WEIGHTS = "competing-weights"
    DANGLING_LINK = "dangling-link"
    PATH_IS_A_PATTERN = "path-is-a-pattern"

    # Checkpoint: architecture and tensors
    NO_ARCHITECTURES = "no-architectures"
    UNKNOWN_ARCHITECTURE = "unknown-architecture"
    ARCHITECTURE_MISMATCH = "architecture-mismatch"
    CANNOT_BUILD = "cannot-build"
    MISSING_REMOTE_CODE = "missing-remote-code"
    CONFIG_MISMATCH = "config-mismatch"
    MISSING_TENSOR = "missing-tensor"
    UNEXPECTED_TENSOR = "unexpected-tensor"
    MISSHAPEN_TENSOR = "misshapen-tensor"
    RENAMED_TENSORS = "renamed-tensors"
    UNKNOWN_WEIGHT_FORMAT = "unknown-weight-format"
    TIED_HEAD = "tied-head"
    INVALID_QUANTISATION = "invalid-quantisation"
    UNKNOWN_QUANT_METHOD = "unknown-quant-method"
    QUANTISATION_MISMATCH = "quantisation-mismatch"

    # Checkpoint: adapters
    INVALID_ADAPTER = "invalid-adapter"

    # Checkpoint: tokenizer and processor
    MISSING_TOKENIZER = "missing-tokenizer"
    INVALID_TOKENIZER = "invalid-tokenizer"
    UNKNOWN_TOKENIZER_CLASS = "unknown-tokenizer-class"
    VOCABULARY_MISMATCH = "vocabulary-mismatch"
    TOKEN_ID_OUT_OF_RANGE = "token-id-out-of-range"
    EOS_MISMATCH = "eos-mismatch"
    INVALID_TEMPLATE = "invalid-template"
    TEMPLATE_CONFLICT = "template-conflict"
    MISSING_PROCESSOR = "missing-processor"
    UNKNOWN_PROCESSOR_CLASS = "unknown-processor-class"
    PROCESSOR_MISMATCH = "processor-mismatch"
    IMAGE_TOKEN_MISMATCH = "image-token-mismatch"

    # Checkpoint: compared with the original
    LOST_FILE = "lost-file"
    LOST_KEY = "lost-key"
    CHANGED_KEY = "changed-key"
    ADDED_KEY = "added-key"
    CHANGED_TOKENIZER = "changed-tokenizer"
    LOST_TEMPLATE = "lost-template"
    CHANGED_TEMPLATE = "changed-template"

    # Processor
    TOKEN_IDS = "token-ids"
    CHAT_IDS = "chat-ids"
    PLACEHOLDERS = "placeholders"
    PIXELS = "pixels"
    TRUNCATION = "truncation"
    FRAME_RATE = "frame-rate"
    FRAMES = "frames"
    POSITIONS = "positions"
    WAVEFORM = "waveform"
    AUDIO_FEATURES = "audio-features"

    # Crashes
    EXCEPTION = "exception"
    HUNG = "hung"
    KILLED = "killed"

    # Config keys
    UNREAD_KEY = "unread-key"

    # Weights
    SKIPPED_TENSOR = "skipped-tensor"
    PARTLY_USED_TENSOR = "partly-used-tensor"
    CHANGED_WEIGHT = "changed-weight"
    LOSSY_CAST = "lossy-cast"
    COMPLEX_MADE_REAL = "complex-made-real"
    UNWRITTEN_PARAMETER = "unwritten-parameter"
    MISPLACED_EXPERT = "misplaced-expert"
    UNUSED_MODULE = "unused-module"
    MISSING_ATTRIBUTE = "missing-attribute"
    LORA_DROPPED = "lora-dropped"
    LORA_SCALE = "lora-scale"
    LORA_CHANGED = "lora-changed"

    # A live update
    SKIPPED_UPDATE = "skipped-update"
    STALE_TENSOR = "stale-tensor"
    WRONG_UPDATE = "wrong-update"
    STALE_PREFIX_CACHE = "stale-prefix-cache"
    LOST_IN_SLEEP = "lost-in-sleep"

    # Activations
    FED_IDS = "fed-ids"
    STOPPED_EARLY = "stopped-early"
    LOST_REQUEST = "lost-request"
    EMBEDDINGS = "embeddings"
    OUTPUT = "output"
    BLOCK_OUTPUT = "block-output"
    BETWEEN_MODULES = "between-modules"
    ROUTING = "routing"
    NOT_FINITE = "not-finite"
    AGAINST_ENGINE = "against-engine"
    PREFILL_AGAINST_DECODE = "prefill-against-decode"

    # Cache
    CACHE_SHAPE = "cache-shape"
    CACHE_SCALE = "cache-scale"
    UNASKED_QUANTISATION = "unasked-quantisation"
    WRONG_PREFIX_HIT = "wrong-prefix-hit"
    SPLIT_PROMPT = "split-prompt"
    CACHE_KEY = "cache-key"
    CACHE_VALUE = "cache-value"
    CACHE_CROSS_KEY = "cache-cross-key"
    CACHE_CROSS_VALUE = "cache-cross-value"
    CACHE_LATENT = "cache-latent"
    CACHE_CONV = "cache-conv"
    CACHE_STATE = "cache-state"

    # Logits
    LOGITS = "logits"
    VOCABULARY = "vocabulary"
    POOLED_OUTPUT = "pooled-output"
    TOLERANCE = "tolerance"
    SERVED = "served"

    # Output
    SAMPLER_INPUT = "sampler-input"
    CHOSEN_TOKEN = "chosen-token"
    DISTRIBUTION = "distribution"
    SEED = "seed"
    FED_TOKEN = "fed-token"
    LOGPROBS = "logprobs"
    PROMPT_LOGPROBS = "prompt-logprobs"
    STOPPING = "stopping"
    FINISH_REASON = "finish-reason"
    TEXT = "text"
    STREAM = "stream"
    REPLY = "reply"
    NO_ACCEPTANCE = "no-acceptance"
    SAMPLING_DEFAULTS = "sampling-defaults"
    SAMPLING_PARAMETERS = "sampling-parameters"
    TOOL_CALL = "tool-call"
    REASONING = "reasoning"

    # Rollouts
    ROLLOUT_LOGPROBS = "rollout-logprobs"
    DUMP_STALE_WEIGHTS = "dump-stale-weights"
    DUMP_SHIFTED = "dump-shifted"
    DUMP_TEMPERATURE = "dump-temperature"
    DUMP_TRUNCATED = "dump-renormalised"
    DUMP_RETOKENISED = "dump-retokenised"
    DUMP_MASK = "dump-mask"
    DUMP_TOKENS = "dump-outliers"

    # A case's `expect`
    EXPECT_NOT_MET = "expect-not-met"


CRASH_CODES = (Code.EXCEPTION, Code.HUNG, Code.KILLED)
DUMP_CODES = tuple(code for code in Code if code.startswith("dump-"))
IDLE_EXPERTS = "idle-experts"
"""The code of the gap for experts that no token was routed to."""
UNJUDGED = "mostly_unjudged"
"""The key in a stage's measures which says that at least half of its layers were not judged in full."""

Severity = Literal["error", "warning"]
Party = Literal["engine", "reference", "checkpoint", "dump", "unknown"]
Phase = Literal["prefill", "decode"]


@dataclass(frozen=True, kw_only=True)
class Size:
    """How large a divergence is, and how far it extends."""

    worst: float
    """The error of the worst token."""
    rms: float
    """The root mean square of the error over all tokens, in which a token that agrees counts as 0."""
    wrong: int = 0
    tokens: int = 0
    """The number of tokens compared, of which `wrong` differ."""
    over_limit: float = 0.0
    """The error as a multiple of what rounding may give."""


@dataclass(frozen=True, kw_only=True)
class Finding:
    """One problem that a stage found, and its location."""

    code: str
    """A `Code` or a `Setting`. It is typed as `str`, so that a report with a code from a later release still loads."""
    severity: Severity = "error"
    at_fault: Party = "unknown"
    stage: Stage
    location: str | None = None
    """A module or tensor, under its transformers name."""
    layer: int | None = None
    file: str | None = None
    key: str | None = None
    """The key within `file`, such as ``text_config.head_dim`` in ``config.json``."""
    phase: Phase | None = None
    input: str | None = None
    position: int | None = None
    message: str
    """Complete sentences, one fact per line: what is wrong, the evidence, the fix."""
    consequence: bool = False
    """Whether an earlier finding explains this one."""
    exception_type: str | None = None
    """The name of the exception's class, for a crash."""
    signature: str | None = None
    """What tells a crash from another in the same place: its text and function, without numbers and paths."""
    sizes: dict[str, Size] = field(default_factory=dict, compare=False)
    """Effort -> the size of the divergence on the inputs that this effort adds."""
    built_by: str | None = None
    """The class, file and line of the engine's module."""
    quotes_input: bool = False
    """Whether `message` already gives the input and the position, so that a report need not repeat them."""
    effort: str | None = None
    """The least effort whose workload shows it. None if ``quick`` does."""
    after_reload: bool | None = None
    """In a case with `reload`, whether it comes from the live update. False if a cold start has it too."""


@dataclass(frozen=True, kw_only=True)
class Gap:
    """Something that was not compared, and why."""

    stage: Stage
    location: str | None = None
    reason: str
    code: str | None = None
    """The kind of gap. It is set only for kinds that other code treats specially."""


@dataclass(frozen=True, kw_only=True)
class SourceBuild:
    """An engine whose code is not a release as it was installed, so that its version does not identify it."""

    path: str
    """The checkout, the folder or URL that it was built from, or the installed package that was edited."""
    commit: str | None = None
    dirty: bool | None = None
    """Whether its files differ from the commit, or from those that were installed. None if that is unknown."""
    edited: list[str] = field(default_factory=list)
    """The first few files that differ."""


@dataclass(kw_only=True)
class EngineResult:
    """The result of one setup on one case and dtype."""

    name: str
    """The name that the case gives this setup."""
    engine: str
    version: str | None = None
    source: SourceBuild | None = None
    args: dict[str, Any] | None = None
    """The setup's `args`. None if they were not recorded."""
    device: str | None = None
    attention_backend: str | None = None
    implementation: str | None = None
    """``native``, or ``transformers`` if the engine ran transformers' modules."""
    model_class: str | None = None
    model_file: str | None = None
    substitutes: list[str] = field(default_factory=list)
    verdict: Verdict
    reason: str | None = None
    """Why the verdict is ``error``, ``skipped`` or ``expected``, or why an ``expect`` was not met."""
    findings: list[Finding] = field(default_factory=list)
    """The findings, in causal order."""
    coverage: dict[str, int] = field(default_factory=dict)
    """The number of comparisons that each stage made."""
    gaps: list[Gap] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    """Facts that are neither a fault nor a gap, such as routing flips that were excused."""
    measures: dict[str, Any] = field(default_factory=dict)
    """Figures behind the verdict, such as how close the worst clean point came to its limit."""
    log: str | None = None
    seconds: float | None = None
    tensors: str | None = None
    """The folder with the tensors that `--keep-tensors` saved."""
    reused: str | None = None
    """The time of the capture, if the trace was reused from an earlier run."""
    unfinished: bool = False
    """Whether the run ended before this engine was tested."""

    @property
    def first_divergence(self) -> Finding | None:
        return next((finding for finding in self.findings if finding.severity == "error"), None)


@dataclass(kw_only=True)
class CaseResult:
    """The results of one case in one dtype."""

    id: str
    name: str
    model: str
    dtype: str | None
    reference: str | None = None
    """What the engines were compared with, such as ``transformers 5.25.1``. None if there was no reference."""
    revision: str | None = None
    """The hub commit that the model resolved to."""
    tolerance: dict[str, float] | None = None
    notes: list[str] = field(default_factory=list)
    engines: list[EngineResult] = field(default_factory=list)


def exit_code(results: Iterable[CaseResult]) -> ExitCode:
    """Return a run's exit code.

    A divergence takes precedence over "could not test", and a run that compared nothing never passes.
    """
    cases = list(results)
    verdicts = {engine.verdict for case in cases for engine in case.engines}
    if verdicts & {Verdict.DIVERGED, Verdict.CRASHED}:
        return ExitCode.DIVERGED
    if Verdict.ERROR in verdicts or verdicts <= {Verdict.SKIPPED} or not all(case.engines for case in cases):
        return ExitCode.COULD_NOT_TEST
    return ExitCode.OK
