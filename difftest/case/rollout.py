"""The keys that make an input a rollout: a log-probability and a mask value for each token of its completion."""

import math
from collections.abc import Sequence
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, Field

from difftest.case.wording import describe, quote

KEYS = ("logprobs", "trainer_logprobs", "loss_mask")
_ROUNDING = 1e-3
"""How far above 0 a kernel's rounding may leave the log-probability of a certain token."""


def _numbers(values: Any) -> Any:
    if isinstance(values, list | tuple) and any(isinstance(value, bool) for value in values):
        raise ValueError("expected a number for each token, found true or false.")
    return values


def _missing_as_none(values: tuple[float | None, ...]) -> tuple[float | None, ...]:
    return tuple(value if value is not None and math.isfinite(value) else None for value in values)


def _flags(values: Any) -> Any:
    if not isinstance(values, list | tuple):
        return values
    for value in (value for value in values if value not in (0, 1)):
        raise ValueError(f"expected 0 or 1 for each token, found {describe(value)}.")
    return [*map(int, values)]


Logprobs = Annotated[
    tuple[float | None, ...], Field(min_length=1), BeforeValidator(_numbers), AfterValidator(_missing_as_none)
]
Mask = Annotated[tuple[int, ...], Field(min_length=1), BeforeValidator(_flags)]


def wrong_length(key: str, values: int, tokens: int) -> str:
    return (
        f"{quote(key)} has {values} values for {tokens} tokens. Give one for each token of the completion. If the text "
        "was tokenised again after sampling, dump the sampled ids instead."
    )


def check(completion: Sequence[int] | None, columns: dict[str, Sequence[Any] | None]) -> None:
    """Raise ValueError unless the values of `KEYS` are all absent, or fit `completion`."""
    if not (given := {key: values for key, values in columns.items() if values is not None}):
        return
    if completion is None or "logprobs" not in given:
        needed = "completion_ids" if completion is None else "logprobs"
        raise ValueError(f'{quote(next(iter(given)))} needs "{needed}", with a value for each sampled token.')
    for key, values in given.items():
        if len(values) != len(completion):
            raise ValueError(wrong_length(key, len(values), len(completion)))
    if not any(mask := given.pop("loss_mask", [1] * len(completion))):
        raise ValueError('"loss_mask" is 0 for every token, which leaves nothing to compare.')
    for key, values in given.items():
        if (most := max(value or 0 for value, counts in zip(values, mask, strict=True) if counts)) > _ROUNDING:
            raise ValueError(
                f"{quote(key)} has the value {most:g}, and a log-probability is at most 0. Give natural logarithms, "
                "not probabilities, logits or losses."
            )
