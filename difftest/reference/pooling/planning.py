"""Plan the inputs of a pooling model. None of them decodes."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import torch

from difftest.checkpoint.task import architecture
from difftest.engines.hf import encoding
from difftest.errors import BadUsage, CouldNotTest
from difftest.findings import Gap, Stage
from difftest.reference import workload
from difftest.reference.inputs import AWKWARD, TOKEN_BUDGET, InputPlanner, Limits
from difftest.reference.model import ReferenceModel
from difftest.trace.paths import ServingPath
from difftest.trace.plan import CONTEXT_MARGIN, NO_SALT, Plan, PlannedInput, Point
from difftest.trace.pooling import Pooling

_QUESTION = "What did the ferry carry?"
_BATCH = (3, 17, 2, 31, 9, 64, 4, 33, 16, 6, 65, 12)
"""The lengths of the inputs that effort standard adds, around the sizes of the kernels' tiles."""


def head_of(model: Any, points: list[Point]) -> tuple[str, set[str]]:
    """Return the name under which the pooled output is reported, and the points that are judged as a part of it."""
    last_block = max(index for index, point in enumerate(points) if point.block or point.kind == "block")
    after = [point.name for point in points[last_block + 1 :]]
    head = [name for name in after if any(isinstance(m, torch.nn.Linear) for m in model.get_submodule(name).modules())]
    return (head or ["pooler"])[-1], set(head)


def describe(reference: ReferenceModel, plan: Plan, limits: Limits) -> Pooling:
    if plan.reference is None:
        raise CouldNotTest(f'The task "{plan.task}" needs transformers as the reference. {plan.no_reference}')
    model, recipe = reference.model(plan.dtype), reference.recipe
    with torch.no_grad():
        one, other = (model.base_model(**encoding.model_inputs([3, 4, last], {}, model))[0][0] for last in (5, 6))
    causal = bool((one[0] - other[0]).float().norm() <= 1e-4 * one[0].float().norm()) and bool(plan.cache_shapes)
    per_token = architecture(recipe.config).endswith("TokenClassification") and plan.task != "embed"
    last_only = not per_token
    if plan.task == "embed" and recipe.modules:
        rows = one.float().cpu()
        last_only = torch.equal(recipe.embed(rows), recipe.embed(rows[-1:]))
    limit = recipe.limit(reference.frontend.tokenizer, limits.positions)
    return Pooling(causal=causal, in_chunks=causal and last_only, per_token=per_token, limit=limit)


class PoolingInputs:
    def __init__(self, reference: ReferenceModel, plan: Plan, planner: InputPlanner, limits: Limits) -> None:
        assert plan.pooling is not None
        self._reference, self._plan, self._planner, self._pooling = reference, plan, planner, plan.pooling
        self._tokenizer, self._windows = reference.frontend.tokenizer, limits.windows
        self._room = (plan.pooling.limit or 1 << 30) - CONTEXT_MARGIN

    def inputs(self) -> list[PlannedInput]:
        """Return the inputs to run. Those that are too long are cut, and their whole text goes in `Plan.too_long`."""
        given = self._reference.request.inputs
        planned = [*map(self._finalised, self._defaults() if given is None else given)]
        for key, window in self._windows.items():
            if max(len(item.ids) for item in planned) <= window < self._room:
                self._gap(Stage.ACTIVATIONS, f"No input crosses {key} = {window}. To cross it, add a longer one.")
        if given is None and not self._plan.too_long:
            self._gap(Stage.PROCESSOR, "No input is over the model's length limit, so truncation was not compared.")
        return planned

    def _defaults(self) -> list[PlannedInput]:
        planner, limit = self._planner, self._pooling.limit or 1 << 30
        crossable = [window + 16 for window in self._windows.values() if window < TOKEN_BUDGET]
        long = PlannedInput(
            name="long", ids=planner.filler(min(self._room, max([workload.CROSSES_A_CHUNK, *crossable])))
        )
        if self._tokenizer is None:
            return [long]
        inputs = [PlannedInput(name="prompt", prompt="The capital of France is Paris."), long]
        inputs.append(PlannedInput(name="awkward", prompt=AWKWARD + "end"))
        # Engines join a decoder's pair in ways of their own, since its tokenizer has no template for one.
        if pairs := self._plan.task == "score" and not self._pooling.causal:
            inputs.append(PlannedInput(name="pair", pair=[_QUESTION, planner.text(24)]))
            inputs.append(PlannedInput(name="pair-long-query", pair=[planner.text(40), "Pears."]))
        if limit <= TOKEN_BUDGET:
            text, name = planner.text(limit + 40), "over-the-limit"
            inputs.append(
                PlannedInput(name=name, pair=[_QUESTION, text]) if pairs else PlannedInput(name=name, prompt=text)
            )
        return inputs

    def _finalised(self, item: PlannedInput) -> PlannedInput:
        self._check(item)
        if item.messages:  # an engine's pooling API takes a chat only in its server
            text = encoding.text_of(item, self._reference.frontend, False, open_turn=False)
            item = PlannedInput(name=item.name, ids=self._tokenizer(text, add_special_tokens=False)["input_ids"])
        if item.ids and len(item.ids) > self._room:
            raise BadUsage(f'Input "{item.name}" has {len(item.ids)} tokens. Give at most {self._room} for this model.')
        if not item.ids and len((item := self._encoded(item)).ids) > self._room:
            self._plan.too_long.append(self._encoded(replace(item, name=f"{item.name} (whole)"), self._pooling.limit))
            item = self._encoded(self._shortened(item))
        if not item.ids:
            raise BadUsage(f'Input "{item.name}" has no tokens.')
        return self._planner.finalise(replace(item, decode_ids=[]))

    def _check(self, item: PlannedInput) -> None:
        name, task = f'Input "{item.name}"', self._plan.task
        if item.media:
            raise CouldNotTest(f'{name} has media, and difftest judges the task "{task}" on text alone.')
        if item.decode_ids:
            raise BadUsage(f'{name} has "completion_ids", and the task "{task}" generates nothing. Remove them.')
        if item.pair and task != "score":
            raise BadUsage(f'{name} is a pair, which needs a model with one score. The task is "{task}": give prompts.')
        if not item.ids and self._tokenizer is None:
            raise BadUsage(f"{name} is text, and the checkpoint has no tokenizer. Give token_ids.")

    def _texts(self, item: PlannedInput) -> list[str]:
        first, *second = item.pair or [item.prompt or ""]
        return [self._reference.recipe.prepared(first), *second]

    def _encoded(self, item: PlannedInput, limit: int | None = None) -> PlannedInput:
        found = self._tokenizer(*self._texts(item), truncation=limit is not None, max_length=limit)
        types = found.get("token_type_ids") or []
        return replace(item, ids=found["input_ids"], token_types=types if any(types) else [])

    def _shortened(self, item: PlannedInput) -> PlannedInput:
        """Cut the end off the longer text until the input fits."""
        texts = item.pair or [item.prompt or ""]
        while (count := len(self._encoded(item).ids)) > self._room and any(texts):
            longest = max(texts, key=len)
            kept = longest[: max(len(longest) // 2, int(len(longest) * self._room / count) - 1)]
            texts = [kept if text is longest else text for text in texts]
            item = replace(item, pair=texts) if item.pair else replace(item, prompt=texts[0])
        return item

    def _gap(self, stage: Stage, reason: str) -> None:
        self._plan.gaps.append(Gap(stage=stage, reason=reason))


def arrange(plan: Plan, paths: list[str], filler: workload.Filler) -> None:
    """Assign the inputs to rounds. A repeated prefix is sent to every model, since an encoder must not get a hit."""
    assert plan.pooling is not None
    room = (plan.pooling.limit or 1 << 30) - CONTEXT_MARGIN
    if plan.effort != "quick" and ServingPath.BATCH in paths:
        taken = {planned.name for planned in plan.inputs}
        more = (PlannedInput(name=f"wide-{size}", ids=filler(size, size), derived=True) for size in _BATCH)
        plan.inputs += [replace(p, effort="standard") for p in more if p.name not in taken and len(p.ids) <= room]
    workload.arrange(plan, paths, filler)
    # Not every engine takes a cache salt for pooling.
    plan.inputs = [replace(planned, decode_ids=[], tenant=NO_SALT) for planned in plan.inputs]
    possible = {ServingPath.BATCH, ServingPath.REUSE}
    possible |= {ServingPath.CHUNKS, ServingPath.PREFIX} if plan.pooling.in_chunks else set()
    plan.paths = [path for path in plan.paths if path in possible]
    plan.chunk = plan.chunk if plan.pooling.in_chunks else None
