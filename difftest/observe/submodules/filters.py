"""Keep out of the trace whatever a `RecordSpec` does not ask for."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch

from difftest.observe.probe import Probe
from difftest.observe.steps import Step
from difftest.observe.wrapping import wrapped
from difftest.trace import keys
from difftest.trace.plan import Plan
from difftest.trace.submodules import RecordSpec

_LOGIT_ROWS = 3
"""The most rows of logits to keep for one request in one step."""

Add = Callable[[Step, str, torch.Tensor], None]


def install(stack: ExitStack, probe: Probe, plan: Plan, watch: RecordSpec) -> None:
    trace_filter = _Filter(plan, watch, Step.add)
    stack.enter_context(wrapped(Step, "add", trace_filter.add))
    stack.enter_context(wrapped(Step, "flush", trace_filter.flush))

    def record_caches(original: Any, read: Any) -> None:
        if watch.caches:
            original(lambda index: (item for item in read(index) if item.layer in watch.caches))

    for recorder in ("record_caches", "record_committed_states"):
        stack.enter_context(wrapped(probe, recorder, record_caches))
    if not watch.logits:
        stack.enter_context(wrapped(probe, "record_logits", lambda *unused: None))


class _Filter:
    """Wrappers for `Step.add` and `Step.flush` that drop the tensors that were not asked for."""

    def __init__(self, plan: Plan, watch: RecordSpec, add: Add) -> None:
        self._watch, self._add, self._points = watch, add, set(watch.points)
        self._blocks = {point.name for point in plan.points if point.kind == "block" and watch.compact}
        self._held: dict[str, torch.Tensor] = {}
        """A block's outputs, held back until it is known whether its residual stream follows."""
        self._logits: torch.Tensor | None = None
        self._firsts: dict[bool, Step] = {}

    def add(self, original: Add, step: Step, key: str, tensor: torch.Tensor) -> None:
        name, slot = [*keys.split(key), ""][:2]
        if key == keys.ALL_LOGITS:
            self._logits = tensor
        elif key == keys.rows(keys.ALL_LOGITS) and self._logits is not None:
            self._add_logits(step, self._logits, tensor)
        elif name in self._blocks and slot in ("out", "out.residual"):
            self._held[key] = tensor
        elif name in self._blocks and slot == "out.stream":
            self._held = {}
            original(step, key, tensor)
        elif (
            name in self._points
            or name == keys.CACHE
            or (slot == keys.EXPERTS and self._points)
            or slot.startswith(keys.INNER)
            or (key.startswith(keys.SAMPLED_LOGITS) and self._watch.sampled and self._is_first_of_phase(step))
        ):
            original(step, key, tensor)

    def flush(self, original: Callable[[Step], None], step: Step) -> None:
        for key, tensor in self._held.items():
            self._add(step, key, tensor)
        self._held = {}
        original(step)

    def _is_first_of_phase(self, step: Step) -> bool:
        """Return whether this is the first prefill step or the first decode step.

        Only those two keep their sampled logits, because one row is larger than all of a token's block outputs.
        """
        return self._firsts.setdefault(all(len(s.ids) == 1 or bool(s.parents) for s in step.spans), step) is step

    def _add_logits(self, step: Step, logits: torch.Tensor, rows: torch.Tensor) -> None:
        kept: list[int] = []
        for span in (span for span in step.spans if span.input in self._watch.logits):
            first = span.row + max(0, self._watch.logits[span.input] - span.start)
            own = ((rows >= first) & (rows < span.row + len(span.ids))).nonzero()[:, 0]
            most = _LOGIT_ROWS if span.parents is None else len(own)  # any of the drafts may be the accepted ones
            kept += own[torch.linspace(0, len(own) - 1, min(len(own), most)).long()].tolist()
        if kept:
            self._add(step, keys.ALL_LOGITS, logits[kept])
            self._add(step, keys.rows(keys.ALL_LOGITS), rows[kept])
