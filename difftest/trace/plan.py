"""What every engine is asked to run and to show. The reference pass writes it, once for a case and dtype."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, Literal

from difftest.findings import Gap

LEFT_OUT = "left out, to keep the capture within the case's disk_budget"


@dataclass(kw_only=True)
class PlannedInput:
    name: str
    prompt: str | None = None
    messages: list[dict[str, Any]] | None = None
    """An image stands in a message as ``{"type": "image"}``, in the order of `images`."""
    images: list[str] = field(default_factory=list)
    ids: list[int] = field(default_factory=list)
    """The reference's ids for the prompt. Every engine is fed these, whatever its own tokenizer gives."""
    decode_ids: list[int] | None = None
    """Fed one per decode step."""
    file_ids: list[int] | None = None
    """What tokenizer.json alone makes of the same text."""
    round: int = 0
    """The inputs of one round are sent together, and finish before the next round starts."""
    repeats: str | None = None
    """The input whose start this one shares, and may find in the prefix cache. No other two share a cache."""
    derived: bool = False
    """Added to the case's own inputs, to take a serving path."""
    prefill_of: str | None = None
    """With no reference: this input is the named one's prompt and decode tokens, in a single prefill."""

    @property
    def media(self) -> list[str]:
        """The files that go through the processor. An input with none is text only."""
        return self.images

    @property
    def all_ids(self) -> list[int]:
        return self.ids + (self.decode_ids or [])


@dataclass(kw_only=True)
class PlanRequest:
    """What the reference is told about a case."""

    checkpoint: str
    """The folder that the engines load."""
    reference: str
    """The folder that the reference loads: the same one, its dequantised copy, or the unquantised original."""
    dtype: str
    args: dict[str, Any] = field(default_factory=dict)
    patch: str | None = None
    trust_remote_code: bool = False
    text_only: bool = False
    inputs: list[PlannedInput] | None = None
    """None: build them from the config."""
    decode_steps: int = 0
    paths: list[str] = field(default_factory=list)
    max_positions: int | None = None
    """The shortest context that one of the case's set-ups is held to."""
    peer: bool = False
    """Another engine is the reference, and transformers only plans and measures."""
    unsound: str | None = None
    """Why the checkpoint's files rule out a reference."""
    threads: int = 1
    ranks: int = 1
    disk_budget: int | None = None
    """In bytes."""


@dataclass(kw_only=True)
class Point:
    """A module of the reference whose input and output are compared."""

    name: str
    kind: Literal["block", "part"]
    block: str | None = None
    """The block that a part belongs to. The final norm and a projector belong to none."""
    layer: int | None = None
    tower: bool = False
    """Its rows are an image's patches, not the tokens."""
    tensors: list[str] = field(default_factory=list)
    """The checkpoint tensors that load into it."""


@dataclass(kw_only=True)
class ProcessorSetup:
    tokenizer: str | None = None
    processor: str | None = None
    image_settings: dict[str, Any] = field(default_factory=dict)


@dataclass(kw_only=True)
class Plan:
    dtype: str
    inputs: list[PlannedInput]
    reference: str | None = None
    """Such as ``transformers 5.25.1``. None where nothing can serve, and `no_reference` then says why."""
    no_reference: str | None = None
    peer: str | None = None
    """The engine that serves instead, such as ``vllm 0.34.0``."""
    other_weights: bool = False
    """The reference holds the original that the checkpoint was made from."""
    token_text: dict[str, str] = field(default_factory=dict)
    has_tokenizer: bool = True
    tokens: int | None = None
    """How many the tokenizer has."""
    multimodal: bool = False
    images: bool = False
    """Multimodal, and not held to text by the case."""
    layers: int | None = None
    max_positions: int | None = None
    points: list[Point] = field(default_factory=list)
    embedding: str | None = None
    head: str = "lm_head"
    parameters: dict[str, list[str]] = field(default_factory=dict)
    """Checkpoint tensor -> the reference's parameters that it loads into."""
    tower_tensors: list[str] = field(default_factory=list)
    """Those of `parameters` that a text input does not use."""
    side_tensors: list[str] = field(default_factory=list)
    """Those of `parameters` that describe a quantised weight, such as its scales."""
    tied: dict[str, list[str]] = field(default_factory=dict)
    """A parameter with several names -> the tensors stored for it, of which an engine needs only one."""
    processor: ProcessorSetup = field(default_factory=ProcessorSetup)
    cache_shapes: dict[str, dict[str, list[int]]] = field(default_factory=dict)
    """Layer number -> kind -> the shape of one token's row, or of one request's state."""
    cache_points: dict[str, dict[str, str]] = field(default_factory=dict)
    """Layer number -> kind -> the point that writes it."""
    settings: dict[str, Any] = field(default_factory=dict)
    """What the reference's built modules use. See `trace.settings`."""
    chunk: int | None = None
    """Prefill goes in steps of at most this many tokens a request."""
    paths: list[str] = field(default_factory=list)
    """The serving paths that the inputs are arranged to take."""
    logit_rows: int = 128
    """For one request in one step. The head treats each row alone, so a sample of a long prefill tests it as well."""
    left_out: list[str] = field(default_factory=list)
    """The parts that are not captured, and neither are the caches that they write. See `trace.budget`."""
    disk_bytes: int = 0
    """An estimate, for one engine's capture and its replay."""
    gaps: list[Gap] = field(default_factory=list)

    def point_of(self, name: str) -> Point | None:
        """The innermost point that is, or holds, the reference's module or parameter `name`."""
        known = vars(self).get("_index")
        if known is None or known[0] is not self.points or known[1] != len(self.points):
            known = vars(self)["_index"] = self.points, len(self.points), {p.name: p for p in reversed(self.points)}
        while name and name not in known[2]:
            name = name.rpartition(".")[0]
        return known[2].get(name)

    def closed_blocks(self) -> dict[str, list[str]]:
        """Block -> its parts that are left out, down the model."""
        closed: dict[str, list[str]] = {}
        for name in self.left_out:
            if (point := self.point_of(name)) and point.block:
                closed.setdefault(point.block, []).append(name)
        return closed

    def cache_point(self, layer: int, kind: str) -> str | None:
        writers = self.cache_points.get(str(layer), {})
        blocks = (p.name for p in self.points if p.kind == "block" and not p.tower and p.layer == layer)
        return writers.get(kind) or next(iter(writers.values()), None) or next(blocks, None)


def within(name: str, module: str) -> bool:
    return name == module or name.startswith(module + ".")
