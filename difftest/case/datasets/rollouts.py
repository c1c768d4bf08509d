"""Make an input of a row of an RL dump, whichever framework named its columns and laid out its tokens."""

from collections.abc import Callable, Sequence
from typing import Any

from difftest.case.datasets import turns
from difftest.case.place import Place
from difftest.case.rollout import wrong_length
from difftest.case.wording import quote

_PROMPT = ("prompt_ids", "prompt_token_ids", "prompts", "token_ids", "input_ids", "tokens")
"""Without a column of `_COMPLETION`, one of these holds the whole sequence."""
_COMPLETION = (
    "completion_ids",
    "responses",
    "response_ids",
    "completion_token_ids",
    "response_token_ids",
    "output_ids",
)
_SAMPLER = (
    "logprobs",
    "rollout_log_probs",
    "generation_logprobs",
    "inference_logprobs",
    "completion_logprobs",
    "response_logprobs",
    "rollout_logprobs",
)
_TRAINER = ("trainer_logprobs", "old_log_probs", "prev_logprobs", "log_probs")
_MASK = ("loss_mask", "loss_masks", "response_mask", "token_loss_mask", "token_mask", "completion_mask", "mask")
_RESPONSE_LENGTH = ("response_length", "response_lengths")
_TEMPERATURE = ("temperature", "temperatures", "completion_temperatures")
SAMPLING = (*_TEMPERATURE, "top_p", "top_k")
COLUMNS = {*_PROMPT, *_COMPLETION, *_SAMPLER, *_TRAINER, *_MASK, *_RESPONSE_LENGTH, *SAMPLING}
COLUMNS |= {"attention_mask", "input_lengths"}
NAMES_A_DUMP = (*_SAMPLER, *_COMPLETION[:1])
"""The columns by which a header, or an object that is not a wrapper, is recognised."""
VERL_TEXT = {"input", "output", "score", "step"}
"""The columns of verl's ``rollout_data_dir``."""
NO_LOGPROBS = "no log-probabilities"
HOW_TO_LOG = "Have the framework record them. In verl, set rollout.calculate_log_probs."


class Unusable(Exception):
    """A row has nothing to compare. The argument completes "Rollouts skipped for"."""


def is_rollout(row: dict[str, Any]) -> bool:
    """Return whether a row has a log-probability for each token. In OpenAI's requests, ``logprobs`` is a switch."""
    values = (row.get(name) for name in (*_SAMPLER, *_TRAINER))
    return any(isinstance(value, list) or str(value).lstrip().startswith("[") for value in values)


def is_aborted(row: dict[str, Any], *, after_others: bool) -> bool:
    """Return whether a row is a rollout whose log-probabilities are empty, and so must not be taken for a prompt."""
    return any(name in row and (after_others or name != "logprobs") for name in _SAMPLER) and not row.get("logprobs")


def has_completion(row: dict[str, Any]) -> bool:
    return any(name in row for name in _COMPLETION)


class Rollout:
    """A reader of one row. `take` returns a column's value, and notes that the column was used."""

    def __init__(self, row: dict[str, Any], take: Callable[[str], Any], place: Place) -> None:
        self._row, self._take, self._place = row, take, place
        self.trainer_only = False
        """Whether `keys` found no values of the sampler's, and took the trainer's for them."""

    def keys(self) -> dict[str, Any]:
        """Return the keys of an input. ``token_ids`` is left out if the row gives its prompt as text."""
        logged = {"logprobs": self._list(_SAMPLER), "trainer_logprobs": self._list(_TRAINER)}
        if not any(logged["trainer_logprobs"] or ()):  # NeMo-RL writes zeros if it skips the trainer's pass
            logged["trainer_logprobs"] = None
        if logged["logprobs"] is None:
            logged, self.trainer_only = {"logprobs": logged["trainer_logprobs"]}, True
        if logged["logprobs"] is None:
            raise Unusable(NO_LOGPROBS)
        per_token = {name: values for name, values in logged.items() if values} | {"loss_mask": self._list(_MASK)}
        per_token["temperature"] = self._value(_TEMPERATURE)
        layout = self._split if has_completion(self._row) else self._whole
        prompt, columns = layout({name: values for name, values in per_token.items() if isinstance(values, list)})
        mask = columns.get("loss_mask", [1] * len(columns["completion_ids"]))
        if not any(mask):
            raise Unusable("no token under the loss mask")
        temperatures = [value for value, counts in zip(columns.pop("temperature", ()), mask, strict=False) if counts]
        if any(value != temperatures[0] for value in temperatures):
            raise Unusable("a temperature that changes within the rollout")
        sampling = {"temperature": temperatures[0] if temperatures else per_token["temperature"]}
        sampling |= {name: self._value([name]) for name in ("top_p", "top_k")}
        sampling = {name: value for name, value in sampling.items() if value is not None}
        end = 1 + max(at for at, counts in enumerate(mask) if counts)
        keys: dict[str, Any] = {name: values[:end] for name, values in columns.items()}
        if isinstance(stated := self._value(["sampling"]), dict):
            sampling |= stated
        return keys | ({} if prompt is None else {"token_ids": prompt}) | ({"sampling": sampling} if sampling else {})

    def _split(self, columns: dict[str, list[Any]]) -> tuple[list[int] | None, dict[str, list[Any]]]:
        """Read a row that has the prompt and the completion apart. verl pads the first on the left."""
        completion, prompt = self._list(_COMPLETION) or [], self._list(_PROMPT)
        if not completion:
            raise Unusable("an empty completion")
        is_whole = prompt is self._row.get("input_ids")
        if prompt and is_whole and prompt[-len(completion) :] == completion:
            prompt = prompt[: -len(completion)]
        whole = len(prompt or ()) + len(completion)
        columns = {
            name: values[-len(completion) :] if len(values) == whole else values for name, values in columns.items()
        }
        self._require(columns, len(completion))
        columns["completion_ids"] = completion
        if prompt and len(real := self._list(["attention_mask"]) or []) == whole:
            columns = {name: _kept(values, real[len(prompt) :]) for name, values in columns.items()}
            prompt = _kept(prompt, real[: len(prompt)])
        return prompt, columns

    def _whole(self, columns: dict[str, list[Any]]) -> tuple[list[int], dict[str, list[Any]]]:
        """Read a row that has one sequence. Each column ends where the sequence does, so it covers its last tokens."""
        if not (ids := self._list(_PROMPT)):
            raise self._place.error(
                'this row has log-probabilities but no token ids. Dump the sampled ids too, as "completion_ids": '
                'tokenising the text again may give others. To read only the prompts, name their "column".'
            )
        length = self._value(_RESPONSE_LENGTH)
        if length is None or len(columns["logprobs"]) >= len(ids) - 1:
            length = min(len(columns["logprobs"]), len(ids))
        if not isinstance(length, int) or not 0 <= length <= len(ids):
            raise self._place.error(f"the response's length is {length!r}, and the row has {len(ids)} tokens.")
        self._require({name: values for name, values in columns.items() if len(values) != len(ids)}, length)
        real = self._list(["attention_mask"]) or [1] * len(ids)
        self._require({"attention_mask": real}, len(ids))
        if isinstance(unpadded := self._value(["input_lengths"]), int):
            real = [at < unpadded for at in range(len(ids))]
        if "loss_mask" not in columns:  # the prompt then has placeholders for log-probabilities
            first = next((at for at, value in enumerate(columns["logprobs"]) if value), 0) if length == len(ids) else 0
            columns["loss_mask"] = [0] * first + [1] * (length - first)
        columns = {name: _kept([0] * (len(ids) - len(values)) + values, real) for name, values in columns.items()}
        ids = _kept(ids, real)
        # Nothing predicts the first token.
        start = next((at for at, counts in enumerate(columns["loss_mask"]) if counts and at), len(ids))
        return ids[:start], {name: values[start:] for name, values in (columns | {"completion_ids": ids}).items()}

    def _require(self, columns: dict[str, list[Any]], tokens: int) -> None:
        for name, values in columns.items():
            if len(values) != tokens:
                raise self._place.error(wrong_length(name, len(values), tokens))

    def _value(self, names: Sequence[str]) -> Any:
        """Return the first of these columns that the row fills. NeMo-RL writes each value as a batch of one."""
        for name in (name for name in names if name in self._row):
            if (value := turns.decoded(self._take(name), self._place / name)) is not None:
                is_batch = isinstance(value, list) and len(value) == 1
                return value[0] if is_batch and (isinstance(value[0], list) or name == "input_lengths") else value
        return None

    def _list(self, names: Sequence[str]) -> list[Any] | None:
        if (value := self._value(names)) is not None and not isinstance(value, list):
            name = next(name for name in names if self._take(name) is not None)
            raise self._place.error(f"{quote(name)} must be a list, with a value for each token.")
        return value


def _kept(values: list[Any], mask: list[Any]) -> list[Any]:
    return [value for value, keep in zip(values, mask, strict=True) if keep]
