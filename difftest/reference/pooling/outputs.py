"""Pool the reference's last hidden states, or apply its head's activation, to compare with an engine's output.

The replay has already put the engine's values in place of those hidden states, so any error arises in the pooling.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import product

import torch
from torch.nn.functional import normalize

from difftest.checkpoint.task import label_count
from difftest.reference.conventions import relative_error
from difftest.reference.model import ReferenceModel
from difftest.trace.plan import Plan, PlannedInput
from difftest.trace.pooling import Pooled

Reading = Callable[[torch.Tensor], torch.Tensor]
"""A function from the result of `encoding.logits`, [tokens, width], to an output, [rows, width]."""

_CLS, _MEAN, _LAST = "the first (CLS) token's vector", "the mean of the tokens", "the last token's vector"
_POOLS: dict[str, Reading] = {
    _CLS: lambda rows: rows[:1],
    _MEAN: lambda rows: rows.mean(0, keepdim=True),
    _LAST: lambda rows: rows[-1:],
    "the maximum over the tokens": lambda rows: rows.amax(0, keepdim=True),
}
_RAW, _SIGMOID, _SOFTMAX = "the head's logits", "the sigmoid of the head's logits", "the softmax of the head's logits"
_ACTIVATIONS: dict[str, Reading] = {_RAW: lambda z: z, _SIGMOID: torch.sigmoid, _SOFTMAX: partial(torch.softmax, dim=1)}
_OWN = "what the checkpoint's own functions give"
_EXPLAINS = 0.02
"""Another reading explains an output if it is this close, and ten times closer than the expected one."""


@dataclass(frozen=True)
class Compared:
    """Three tensors of [rows, width] for `Series`, and the words for a finding."""

    engine: torch.Tensor
    reference: torch.Tensor
    rounded: torch.Tensor | None
    record: Pooled


class Outputs:
    """The comparison for all inputs of a replay. Where the checkpoint leaves a choice, the first input makes it."""

    def __init__(self, reference: ReferenceModel, plan: Plan) -> None:
        assert plan.pooling is not None
        self._recipe, self._tokenizer, self._pooling = reference.recipe, reference.frontend.tokenizer, plan.pooling
        self._embeds = plan.task == "embed"
        self._chosen: str | None = None

    def compare(
        self,
        planned: PlannedInput,
        engine: torch.Tensor,
        exact: torch.Tensor,
        rounded: torch.Tensor | None,
        alone: torch.Tensor,
    ) -> Compared:
        """Compare the engine's output with the float32 pass, given the noise pass and the pass without injection."""
        exact, engine = exact.float(), engine.float()
        usual, own = dict(self._usual(exact.shape[1])), self._own(planned)

        def closest(target: torch.Tensor, names: list[str]) -> tuple[float, str]:
            return min(((_distance(target, usual[name](exact)), name) for name in names), key=lambda pair: pair[0])

        if own is not None:
            distance, name = closest(own(exact), [*usual])
            name, read = name if distance < 1e-6 else _OWN, own
        else:
            name = self._chosen or closest(engine, self._allowed())[1]
            self._chosen, read = name if len(planned.ids) > 1 else self._chosen, usual[name]
        expected = read(exact)
        record = Pooled(input=planned.name, expected=name, prescribed=own is not None)
        distance, found = closest(engine, [*usual])
        record.found = found if distance < min(_EXPLAINS, 0.1 * _distance(engine, expected)) else None
        if engine.shape != expected.shape:
            return Compared(engine, expected, None, record)
        floor = self._floor(exact, read)

        def padded(values: torch.Tensor) -> torch.Tensor:
            return torch.cat([values, floor], 1)

        record.end_to_end = _distance(padded(engine), padded(read(alone.float())))
        noise = None if rounded is None else padded(read(rounded.float()))
        return Compared(padded(engine), padded(expected), noise, record)

    def _own(self, planned: PlannedInput) -> Reading | None:
        """Return the reading that the checkpoint asks for, if it asks for one."""
        recipe = self._recipe
        if not self._embeds:
            return (activation := recipe.activation) and partial(self._activated, activation)
        prompt_tokens = 0
        if recipe.prompt and planned.prompt is not None:
            ids = self._tokenizer(recipe.prepared(""))["input_ids"]
            prompt_tokens = len(ids) - (ids[-1] in self._tokenizer.all_special_ids)
        return partial(recipe.embed, prompt_tokens=prompt_tokens) if recipe.modules else None

    def _allowed(self) -> list[str]:
        if self._embeds:
            pools = [_LAST] if self._pooling.causal else [_CLS, _MEAN]
            return [_name(pool, normalised) for pool in pools for normalised in (True, False)]
        config = self._recipe.config
        if config.get("problem_type") == "regression":
            return [_RAW]
        independent = config.get("problem_type") == "multi_label_classification" or label_count(config) == 1
        return [_RAW, _SIGMOID if independent else _SOFTMAX]

    def _usual(self, width: int) -> Iterator[tuple[str, Reading]]:
        if not self._embeds:
            yield from ((name, partial(self._activated, function)) for name, function in _ACTIVATIONS.items())
            return
        projections: dict[str, Reading] = {"": lambda pooled: pooled}
        with suppress(RuntimeError):  # several pooling modes are concatenated before the dense layers
            probe = torch.arange(width, dtype=torch.float32)[None]
            if not torch.equal(self._recipe.projected(probe), probe):
                projections = {"": self._recipe.projected, ", without the dense layers": projections[""]}
        for pool, words, normalised in product(_POOLS, projections, (True, False)):
            yield _name(pool + words, normalised), partial(_embedded, _POOLS[pool], projections[words], normalised)

    def _activated(self, activation: Reading, rows: torch.Tensor) -> torch.Tensor:
        return activation((rows if self._pooling.per_token else rows[-1:])[:, :-1])

    def _floor(self, exact: torch.Tensor, read: Reading) -> torch.Tensor:
        """Return a column to add to every side, [rows, 1 or 0], so that an error is not relative to a logit near 0.

        A logit is a sum whose terms may cancel, and its rounding follows the size of the terms. The column is how far
        the output would move if the logits moved by that size, or by their own.
        """
        if self._embeds:
            return torch.empty(1, 0)
        step, signs = 1e-3, torch.ones(exact.shape[1])
        signs[1::2] = -1  # a softmax ignores a common shift
        size = exact.double().abs().amax(1, keepdim=True)
        moved = read(exact.double() + step * size * signs) - read(exact.double())
        return (moved.norm(dim=1, keepdim=True) / step).float()


def _embedded(pool: Reading, project: Reading, normalised: bool, rows: torch.Tensor) -> torch.Tensor:
    return normalize(project(pool(rows))) if normalised else project(pool(rows))


def _name(pool: str, normalised: bool) -> str:
    return f"{pool}, {'normalised' if normalised else 'not normalised'}"


def _distance(values: torch.Tensor, reference: torch.Tensor) -> float:
    if values.shape != reference.shape:
        return math.inf
    return float(relative_error(values, reference).nan_to_num(math.inf).max())
