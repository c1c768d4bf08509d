"""Decide which columns of a row make the input, and say which were used."""

import base64
from collections import Counter
from functools import partial
from typing import Any

from difftest.case import rollout
from difftest.case.datasets import rollouts, turns
from difftest.case.datasets.source import Row
from difftest.case.model import Input
from difftest.case.place import Place
from difftest.case.wording import closest, describe, unknown
from difftest.trace.media import KINDS, MediaKind

_CHATS = ("messages", "conversations", "conversation")
_IDS = ("token_ids", "prompt_token_ids", "input_ids")
_RANKS = (
    ("prompt", "messages", "token_ids"),
    ("conversations", "conversation"),
    ("instruction",),  # Alpaca, which also has "input", and often a "text" that contains the answer
    ("question", "query", "problem", "input", "text", "prompts", "turns", "prompt_token_ids", "input_ids"),
    ("pair",),
)
"""The columns that may hold the input. The first group that a row has decides, and two of one group are ambiguous."""
_SOURCES = tuple(name for rank in _RANKS for name in rank)
_OPTIONAL = tuple(name for name in Input.model_fields if name not in (*_RANKS[0], "pair", *rollout.KEYS))
_MEDIA = tuple(kind.key for kind in KINDS.values())
_AS_IN_A_CASE = {"name", "prompt", "messages", "token_ids", "completion_ids", *_MEDIA}
"""A JSON line with no other keys is an input as a case spells it, so its chat is not cut before the answer."""
_SECOND_TEXTS = ("document", "passage", "text_pair")
_IDENTIFIERS = ("id", "idx", "index", "uuid", "name")
_HOW = 'Name it with "column" or --column.'
_LISTED = 6


def is_known(name: str, column: str | None) -> bool:
    """Return whether a column of this name may hold the input. `column` is the one that the user named, if any."""
    return _key(name) == _key(column) if column else _key(name) in (*_SOURCES, *rollouts.NAMES_A_DUMP)


def _key(name: str) -> str:
    return name.strip().casefold()


class Columns:
    """A converter from the rows of one file to inputs."""

    def __init__(self, column: str | None) -> None:
        self._column = column and _key(column)
        self._only_text: str | None = None
        """The first row's only column of text, if it has no known column."""
        self._rows = self._empty = self._answers = self._kept_answers = 0
        self._seen: dict[str, str] = {}
        """Each column in lower case -> its name in the file."""
        self._used: dict[str, None] = {}
        self._has_pairs = False
        self._rollouts = self._trainer_only = 0
        self._unusable: Counter[str] = Counter()
        """Why rollouts were skipped -> how many."""

    def input_of(self, read: Row) -> dict[str, Any] | None:
        """Return the keys of an input, not yet validated, or None if the row's input is empty."""
        value, place = read.value, read.place
        self._rows += 1
        if isinstance(value, str) and not self._column:
            self._empty += not value
            return {"prompt": value} if value else None
        whole = read.is_json_line and not self._column and isinstance(value, dict) and value.keys() <= _AS_IN_A_CASE
        if isinstance(value, list) and value and all(map(turns.role_of, value)):
            value = {"messages": value}
        if not isinstance(value, dict):
            raise place.invalid(f'an input is a mapping, such as {{"prompt": "Hello"}}, but found {describe(value)}.')
        if isinstance(value.get("body"), dict):  # a line of OpenAI's batch format
            value = {key: item for key, item in value.items() if key != "body"} | value["body"]
        # Of two names that differ only in case, the one in lower case is meant.
        row = {_key(name): value[name] for name in sorted(value, key=lambda name: name == _key(name))}
        self._seen = {_key(name): name for name in value} | self._seen
        is_rollout = (
            read.is_rollout or rollouts.is_rollout(row) or rollouts.is_aborted(row, after_others=self._rollouts > 0)
        )
        if not is_rollout or (self._column and not (read.is_rollout or rollouts.has_completion(row))):
            return self._plain(row, place, whole)
        try:
            keys = (reader := rollouts.Rollout(row, partial(self._take, row), place)).keys()
        except rollouts.Unusable as reason:
            self._unusable[str(reason)] += 1
            return None
        self._rollouts += 1
        self._trainer_only += reader.trainer_only
        given: dict[str, Any] | None
        if "token_ids" in keys:
            given = {"name": str(name)} if (name := self._take(row, "name")) is not None else {}
        elif (given := self._plain(row, place, whole=True)) is None:
            return None
        return given | keys

    def _plain(self, row: dict[str, Any], place: Place, whole: bool) -> dict[str, Any] | None:
        source = self._source(row, place)
        if self._take(row, source) is None:
            self._empty += 1
            return None
        given = self._content(source, row, place / self._seen[source])
        for name in _OPTIONAL:
            if name not in (source, *_MEDIA) and (found := self._take(row, name)) is not None:
                given[name] = str(found) if name == "name" else turns.decoded(found, place / name)
        for kind in KINDS.values():
            names = (name for name in (kind.key, kind.name, f"{kind.name}s") if name != source)
            if (files := next(filter(None, (self._take(row, name) for name in names)), None)) is not None:
                files = turns.decoded(files, place / kind.key) if turns.lists_files(files) else files
                given[kind.key] = [_file(kind, file) for file in (files if isinstance(files, list) else [files])]
        return self._as_chat(given, source, row, place, whole)

    def summary(self) -> list[str]:
        """Return sentences that say what was taken from the rows so far, and what was not."""
        used, count = self._names(list(self._used)), self._rows - self._empty - self._unusable.total()
        said = [f"{count} input{'s' * (count != 1)}" + (f", from {used}." if used else ".")]
        if ignored := self._names([name for name in self._seen if name not in self._used]):
            said.append(f"Ignored: {ignored}.")
        if any(name in self._seen and name not in self._used for name in _SECOND_TEXTS):
            said.append('For a reranker, give both texts as a JSON list in one column, "pair".')
        if self._trainer_only:
            said.append(
                f"Rollouts with only the trainer's log-probabilities, which were judged in place of the sampler's: "
                f"{self._trainer_only}. {rollouts.HOW_TO_LOG}"
            )
        if self._empty:
            said.append(f"Rows skipped for an empty input: {self._empty}.")
        said += self._skipped_rollouts()
        if self._seen.keys() >= rollouts.VERL_TEXT:
            said.append("This dump of verl's has no token ids or log-probabilities, so only its prompts were read.")
        if self._answers:
            said.append(f"The assistant's last turn was left out of {self._answers}.")
        if self._kept_answers:
            said.append(
                f"The assistant's last turn was kept in {self._kept_answers}, and SGLang makes such a turn a user's. "
                'To leave it out, name the column "messages" with "column" or --column.'
            )
        return said

    def if_all_empty(self) -> str | None:
        """Return advice for a file that gave no input, if that is because its column was empty."""
        if self._unusable:
            advice = [rollouts.HOW_TO_LOG] if rollouts.NO_LOGPROBS in self._unusable else []
            return " ".join([*self._skipped_rollouts(), *advice])
        used = self._names(list(self._used))
        return f"{used} is empty in every row. Is the input in another column? {_HOW}" if used else None

    def _skipped_rollouts(self) -> list[str]:
        return [f"Rollouts skipped for {reason}: {count}." for reason, count in self._unusable.items()]

    def _names(self, keys: list[str]) -> str:
        more = f" and {len(keys) - _LISTED} more" if len(keys) > _LISTED else ""
        return ", ".join(describe(self._seen[key]) for key in keys[:_LISTED]) + more

    def _take(self, row: dict[str, Any], name: str) -> Any:
        if name in row:
            self._used[name] = None
        return None if _is_empty(row.get(name)) else row[name]

    def _source(self, row: dict[str, Any], place: Place) -> str:
        if self._column:
            if self._column not in row:
                raise place.error(unknown("column", self._column, (self._seen[name] for name in row)))
            return self._column
        for rank in _RANKS:
            present = [name for name in row if name in rank and (name != "pair" or self._is_pair(row[name]))]
            filled = [name for name in present if not _is_empty(row[name])]
            if len(filled) > 1:
                raise place.error(f"the input could be any of the columns {self._names(filled)}. {_HOW}")
            # An empty cell is not a reason to take a column of a later group, which may hold the answer.
            if found := filled or [name for name in present if name in self._used] or present:
                if self._only_text:  # the first row lacked the input, and its other text was taken for it
                    names = self._names([self._only_text, found[0]])
                    raise place.error(f"the input could be any of the columns {names}. {_HOW}")
                return found[0]
        texts = [name for name, value in row.items() if _is_prose(name, value)]
        if self._rows == 1 and len(texts) == 1:
            self._only_text = texts[0]
        if self._only_text in row:
            if others := [name for name in texts if name != self._only_text]:
                names = self._names([str(self._only_text), *others])
                raise place.error(f"cannot tell which of the columns {names} is the input. {_HOW}")
            return str(self._only_text)
        for name in row if self._rows > 1 else ():
            if name not in _OPTIONAL and closest(name, self._used):
                raise place.error(unknown("key", name, self._used))
        if not row or self._rows > 1:
            raise place.error('this row has no input. Give it a "prompt", "messages" or "token_ids".')
        raise place.error(f"cannot tell which of the columns {self._names(texts or list(row))} is the input. {_HOW}")

    def _content(self, source: str, row: dict[str, Any], place: Place) -> dict[str, Any]:
        """Return the prompt, messages or token ids in the column `source`. The type of its value tells which."""
        value = row[source]
        if source == "pair" and self._is_pair(value):
            self._has_pairs = True
            return {"pair": turns.decoded(value, place)}
        if source in (*_CHATS, *_IDS, "turns"):
            value = turns.decoded(value, place)
        if source == "turns" and value and isinstance(value, list) and isinstance(value[0], str):
            value = value[0]  # MT-Bench's later questions follow answers that the file does not have
        if source in _CHATS or (value and isinstance(value, list) and isinstance(value[0], dict)):
            return {"messages": [turns.message(turn, place) for turn in value] if isinstance(value, list) else value}
        if source in _IDS or (value and isinstance(value, list) and isinstance(value[0], int)):
            return {"token_ids": value}
        if source == "instruction" and isinstance(value, str) and (more := self._take(row, "input")) is not None:
            value = f"{value}\n\n{more}"
        return {"prompt": value}

    def _is_pair(self, value: Any) -> bool:
        """Return whether a cell of the column "pair" is meant as a list. In a translation set it names languages."""
        return self._has_pairs or not isinstance(value, str) or value.lstrip()[:1] in ("", "[")

    def _as_chat(
        self, given: dict[str, Any], source: str, row: dict[str, Any], place: Place, whole: bool
    ) -> dict[str, Any]:
        """Make a prompt a chat if the row has something that only a chat can carry, and complete a chat's turns."""
        if "token_ids" in given or "pair" in given:
            return given
        system = self._take(row, "system") if source != "system" else None
        earlier = turns.decoded(self._take(row, "history"), place / "history") if source == "instruction" else None
        if "prompt" in given and (system or earlier or given.get("tools") or given.get("chat_template_kwargs")):
            question = {"role": "user", "content": given.pop("prompt")}
            given["messages"] = [*turns.history(earlier or [], place / "history"), question]
        if not isinstance(messages := given.get("messages"), list):
            return given
        if system and messages and turns.role_of(messages[0]) != "system":
            messages = [{"role": "system", "content": system}, *messages]
        asked = messages if "completion_ids" in given else turns.without_answer(messages)
        if whole:
            self._kept_answers, asked = self._kept_answers + (len(asked) < len(messages)), messages
        self._answers += len(asked) < len(messages)
        counts = {name: len(given.get(kind.key, ())) for name, kind in KINDS.items()}
        return given | {"messages": turns.with_placeholders(asked, counts)}


def _is_empty(value: Any) -> bool:
    return value is None or value in ("", [], {}) or value != value  # pandas writes a missing value as NaN


def _is_prose(name: str, value: Any) -> bool:
    identifies = name in _IDENTIFIERS or name.endswith("_id") or name in _OPTIONAL
    return not identifies and isinstance(value, str) and any(map(str.isalpha, value))


def _file(kind: MediaKind, value: Any) -> Any:
    """Convert a file as the datasets library stores it, ``{bytes: ..., path: ...}``, to a data URL or a path."""
    if isinstance(value, dict):
        value = value.get("bytes") or value.get("path") or value
    return f"data:{kind.name}/*;base64,{base64.b64encode(value).decode()}" if isinstance(value, bytes) else value
