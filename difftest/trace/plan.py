"""The plan: what every engine must run and record. The reference pass writes it once for each case and dtype."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, Literal

from difftest.findings import Gap
from difftest.trace.effort import Effort
from difftest.trace.lora import LoraAdapter
from difftest.trace.media import KINDS
from difftest.trace.pooling import Pooling
from difftest.trace.rollouts import Rollout
from difftest.trace.task import Task
from difftest.trace.video import Sampled

LEFT_OUT = "left out, to keep the capture within the case's disk_budget"
CONTEXT_MARGIN = 8
"""Engines refuse a request that comes within a few tokens of the model's maximum length."""
NO_SALT = "default"


@dataclass(kw_only=True)
class PlannedInput:
    name: str
    prompt: str | None = None
    messages: list[dict[str, Any]] | None = None
    """The chat messages. Each image appears as ``{"type": "image"}``, in the order of `images`.
    Audio and videos appear in the same way.

    They are in transformers' form: the arguments of a tool call are a dict, and `content` is never None.
    """
    pair: list[str] = field(default_factory=list)
    """A query and a passage, for a model that scores them together."""
    token_types: list[int] = field(default_factory=list)
    """The token type of each of `ids`, unless all are 0."""
    tools: list[dict[str, Any]] = field(default_factory=list)
    chat_template_kwargs: dict[str, Any] = field(default_factory=dict)
    images: list[str] = field(default_factory=list)
    audio: list[str] = field(default_factory=list)
    videos: list[str] = field(default_factory=list)
    frames: list[Sampled] = field(default_factory=list)
    """The frames of each of `videos`."""
    ids: list[int] = field(default_factory=list)
    """The reference's ids for the prompt. Every engine is fed these, whatever its own tokenizer gives."""
    decode_ids: list[int] | None = None
    """The ids that are forced in decode, one per step."""
    file_ids: list[int] | None = None
    """The ids that tokenizer.json alone gives for the same text."""
    round: int = 0
    """The input's round. A round's inputs are sent together, and finish before the next round starts."""
    turn: int = 0
    """Its place within the round. Inputs with the same number are sent in the plan's order."""
    repeats: str | None = None
    """The input whose prefix this one repeats, and may find in the prefix cache. No other inputs share a cache."""
    derived: bool = False
    """Whether difftest added this input to exercise a serving path."""
    effort: Effort = "quick"
    """The least effort at which difftest sends this input."""
    group: str | None = None
    """The part of the stress workload that it belongs to. Such an input is replayed only if screening selects it."""
    tenant: str | None = None
    """Inputs of the same tenant share a prefix cache. Those of `NO_SALT` are sent without a cache salt."""
    abort_after: int | None = None
    """Abort the request once it has generated this many tokens."""
    spare_pages: int | None = None
    """Preempt a request of this round: leave only this many pages of the KV cache free while this one runs."""
    beside: str | None = None
    """The input with media that this one is sent with, whatever its round."""
    image_span: list[int] | None = None
    """The positions of the first and the last image token."""
    replica: int = 0
    """The data-parallel replica that it is sent to."""
    copy_of: str | None = None
    """The input of the first replica that this one repeats on another."""
    adapter: str | None = None
    """The name of its LoRA adapter. None is the base model."""
    adapter_test: str | None = None
    """Its part in the batch that mixes the adapters: `lora.MIXED` or `lora.AGAIN`."""
    prefill_of: str | None = None
    """The input whose prompt and decode tokens this one runs as a single prefill. Used if there is no reference."""

    @property
    def media(self) -> list[str]:
        """The files that go through the processor. An input with none is text only."""
        return [path for files in self.media_by_kind.values() for path in files]

    @property
    def media_by_kind(self) -> dict[str, list[str]]:
        """The files of each kind of media that it has."""
        return {name: files for name, kind in KINDS.items() if (files := getattr(self, kind.key))}

    @property
    def all_ids(self) -> list[int]:
        return self.ids + (self.decode_ids or [])


@dataclass(kw_only=True)
class PlanRequest:
    """The parts of a case that the reference needs to build a plan."""

    checkpoint: str
    """The folder that the engines load."""
    reference: str
    """The folder that the reference loads: the same one, its `dequantised` description, or the unquantised original."""
    dtype: str
    task: Task = "generate"
    args: dict[str, Any] = field(default_factory=dict)
    patch: str | None = None
    trust_remote_code: bool = False
    template_defaults: dict[str, Any] = field(default_factory=dict)
    """The chat template's variables that the engines' arguments set."""
    modalities: list[str] | None = None
    """The case's `modalities`. None means all that the model takes."""
    inputs: list[PlannedInput] | None = None
    """The case's inputs, or None to build the defaults from the config."""
    rollouts: list[Rollout] = field(default_factory=list)
    """What an RL dump logged for those of `inputs` that are rollouts."""
    decode_steps: int = 0
    draft_tokens: int = 0
    """The most drafts that any of the case's setups can accept in a step."""
    effort: Effort = "quick"
    paths: list[str] = field(default_factory=list)
    max_positions: int | None = None
    """The shortest context length that any of the case's setups is limited to."""
    peer: bool = False
    """Whether another engine is the reference. transformers then only plans and measures."""
    unsound: str | None = None
    """Why the checkpoint's files rule out a reference."""
    threads: int = 1
    ranks: int = 1
    adapters: list[LoraAdapter] = field(default_factory=list)
    disk_budget: int | None = None
    """The disk budget in bytes."""


@dataclass(kw_only=True)
class Point:
    """A module of the reference whose input and output are compared."""

    name: str
    kind: Literal["block", "part"]
    block: str | None = None
    """The block that a part belongs to. The final norm and a projector belong to none."""
    layer: int | None = None
    tower: bool = False
    """Whether it is in a vision or audio tower, where rows are patches or frames instead of tokens."""
    tensors: list[str] = field(default_factory=list)
    """The checkpoint tensors that load into it."""


@dataclass(kw_only=True)
class ProcessorSetup:
    tokenizer: str | None = None
    processor: str | None = None
    image_settings: dict[str, Any] = field(default_factory=dict)
    audio_settings: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class EngineLimits:
    """The scheduling limits that a started engine resolved its arguments to."""

    page: int = 1
    """The tokens in a page of the KV cache."""
    step: int | None = None
    """The most tokens in a step, or None if the engine does not split a prompt."""
    chunks_alone: bool = True
    """Whether a prompt is split at `step` even if no other request is running."""
    batch: int = 1
    """The most requests in a step."""
    pool: int | None = None
    """The tokens that the KV cache holds, if the engine can start with fewer than its context length."""
    prefix_cache: bool = False
    mixes: bool = False
    """Whether one step can hold both prefill and decode."""
    drafts: int = 0
    """The drafts for which a request takes pages ahead, if the engine preempts when it runs out of pages."""


@dataclass(kw_only=True)
class Stress:
    """What the stress workload needs to know of the model. See `reference.stress`."""

    longest: int
    """The most tokens in a request, decode included."""
    shortest: int = 0
    """Every prompt is longer than this."""
    step: int
    batch: int
    """With `step`, the limits that the engine is started with."""
    paths: list[str]
    """The case's `paths`."""
    tokens: list[int]
    """Ordinary ids, to draw prompts from."""
    small_model: bool = False
    """Whether a long input is cheap enough to replay without a reason for suspicion."""
    cache_layers: list[int] = field(default_factory=list)
    """The layers whose caches are read."""
    images: list[PlannedInput] = field(default_factory=list)
    limits: EngineLimits | None = None
    """The engine's limits, once the workload has been added to the plan's inputs."""
    selected: list[str] | None = None
    """The inputs with a `group` that are replayed. None until screening has chosen them."""


@dataclass(kw_only=True)
class Plan:
    dtype: str
    inputs: list[PlannedInput]
    task: Task = "generate"
    pooling: Pooling | None = None
    too_long: list[PlannedInput] = field(default_factory=list)
    """A pooling model's inputs that reach its length limit. They are only tokenised, and `inputs` has their starts."""
    effort: Effort = "quick"
    reference: str | None = None
    """The reference, such as ``transformers 5.25.1``. None if there is none, and `no_reference` then says why."""
    no_reference: str | None = None
    peer: str | None = None
    """The engine that is the reference instead of transformers, such as ``vllm 0.34.0``."""
    other_weights: bool = False
    """Whether the reference loads the original model that the checkpoint was made from."""
    token_text: dict[str, str] = field(default_factory=dict)
    has_tokenizer: bool = True
    tokens: int | None = None
    """The size of the tokenizer's vocabulary."""
    multimodal: bool = False
    images: bool = False
    """Whether images are tested. The first release stored this in place of `modalities`."""
    modalities: list[str] = field(default_factory=list)
    """The kinds of media that the model takes and that the case does not leave out."""
    layers: int | None = None
    max_positions: int | None = None
    points: list[Point] = field(default_factory=list)
    embedding: str | None = None
    head: str = "lm_head"
    parameters: dict[str, list[str]] = field(default_factory=dict)
    """Checkpoint tensor -> the reference's parameters that it loads into."""
    tower_tensors: list[str] = field(default_factory=list)
    """The tensors in `parameters` that a text input does not use."""
    side_tensors: list[str] = field(default_factory=list)
    """The tensors in `parameters` that describe a quantised weight, such as its scales."""
    tied: dict[str, list[str]] = field(default_factory=dict)
    """A parameter with several names -> the tensors stored for it, of which an engine needs only one."""
    processor: ProcessorSetup = field(default_factory=ProcessorSetup)
    cache_shapes: dict[str, dict[str, list[int]]] = field(default_factory=dict)
    """Layer number -> kind -> the shape of one token's row, or of one request's state."""
    encoder_frames: int = 0
    """The rows of a cross-attention cache: the length of the encoder's output."""
    cache_points: dict[str, dict[str, str]] = field(default_factory=dict)
    """Layer number -> kind -> the point that writes it."""
    settings: dict[str, Any] = field(default_factory=dict)
    """The settings that the reference's built modules use. See `trace.settings`."""
    config_keys: list[str] = field(default_factory=list)
    """The keys of the config that the reference's model code reads."""
    chunk: int | None = None
    """The most tokens of one request in one prefill step."""
    paths: list[str] = field(default_factory=list)
    """The serving paths that the inputs are arranged to take."""
    stress: Stress | None = None
    adapters: list[LoraAdapter] = field(default_factory=list)
    rollouts: int = 0
    """The number of rollouts to score. They are in `trace.rollouts.FILE`, and `inputs` has parts of only a few."""
    logit_rows: int = 128
    """The most rows of logits captured per request and step.

    The head treats rows independently, so a sample of a long prefill tests it equally well.
    """
    left_out: list[str] = field(default_factory=list)
    """The parts that are not captured. The caches that they write are not captured either. See `trace.budget`."""
    disk_bytes: int = 0
    """The estimated size of one engine's capture and its replay."""
    gaps: list[Gap] = field(default_factory=list)

    def __post_init__(self) -> None:
        if self.images and not self.modalities:
            self.modalities = ["image"]

    @property
    def has_state(self) -> bool:
        """Whether a layer keeps a conv or recurrent state."""
        return any(kind in ("conv", "state") for kinds in self.cache_shapes.values() for kind in kinds)

    def point_of(self, name: str) -> Point | None:
        """Return the innermost point that is, or contains, the reference's module or parameter `name`."""
        known = vars(self).get("_index")
        if known is None or known[0] is not self.points or known[1] != len(self.points):
            known = vars(self)["_index"] = self.points, len(self.points), {p.name: p for p in reversed(self.points)}
        while name and name not in known[2]:
            name = name.rpartition(".")[0]
        return known[2].get(name)

    def left_out_parts(self) -> dict[str, list[str]]:
        """Return each block that has parts in `left_out`, with those parts, in model order."""
        closed: dict[str, list[str]] = {}
        for name in self.left_out:
            if (point := self.point_of(name)) and point.block:
                closed.setdefault(point.block, []).append(name)
        return closed

    def cache_point(self, layer: int, kind: str) -> str | None:
        """Return the point that writes this cache. Fall back to the layer's first cache writer, then to its block."""
        writers = self.cache_points.get(str(layer), {})
        blocks = (p.name for p in self.points if p.kind == "block" and not p.tower and p.layer == layer)
        return writers.get(kind) or next(iter(writers.values()), None) or next(blocks, None)


def within(name: str, module: str) -> bool:
    """Return whether `name` is `module` or something inside it."""
    return name == module or name.startswith(module + ".")
