"""Read the ``inputs`` key, and the files that it names."""

import json
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any

from difftest.case import locations
from difftest.case.datasets import formats
from difftest.case.datasets.columns import Columns
from difftest.case.datasets.source import MAX_MIB, TOO_LARGE, Source
from difftest.case.media import with_media_found
from difftest.case.model import Frozen, Input
from difftest.case.place import Place
from difftest.case.sampling import Sampling
from difftest.case.text_file import shown
from difftest.case.values import Positive, Text
from difftest.case.wording import describe, quote

Entry = tuple[Any, Place, str]
"""An input as written, its place, and its default name."""


class InputFile(Frozen):
    file: Text
    column: Text | None = None
    limit: Positive | None = None
    sampling: Sampling | None = None
    """What the file's rollouts were sampled with."""


@dataclass
class Inputs:
    """The inputs gathered so far, from a case file or from flags."""

    entries: list[Entry] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def add_file(self, path: Path, column: str | None, limit: int | None) -> None:
        """Add the first `limit` rows of a file, or all of them, and a note on how they were read."""
        source, columns, before = Source(path, column), Columns(column), len(self.entries)
        if limit is None and path.stat().st_size > MAX_MIB * 2**20:
            raise source.place().error(TOO_LARGE)
        found = ((value, row) for row in formats.rows(source) if (value := columns.input_of(row)))
        for value, row in islice(found, limit):
            # A data set's names need not be unique, so they are numbered as default names are.
            self.entries.append((value, row.place, value.pop("name", f"{source.stem}-{row.number}")))
        if len(self.entries) == before:
            advice = columns.if_all_empty() or 'Give it rows with a "prompt", such as {"prompt": "Hello"}.'
            raise source.place().error(f"has no inputs. {advice}")
        self.notes.append(" ".join([f"{shown(path)}:", *columns.summary(), *dict.fromkeys(source.remarks)]))

    def fields(self) -> dict[str, Any]:
        """Validate the entries, and return the fields of `Case` that they set."""
        return {"inputs": build_inputs(self.entries), "input_notes": tuple(dict.fromkeys(self.notes))}


def read_inputs(value: Any, place: Place) -> dict[str, Any]:
    """Return the fields of `Case` that the key ``inputs`` sets."""
    if not isinstance(value, dict) and (not isinstance(value, list) or not value):
        raise place.invalid("expected a list of one input or more, such as [{prompt: Hello}].")
    items = [(value, place)] if isinstance(value, dict) else [(item, place / at) for at, item in enumerate(value)]
    inputs = Inputs()
    for number, (item, at) in enumerate(items, start=1):
        if isinstance(item, dict) and "file" in item:
            given, before = at.parse(InputFile, item), len(inputs.entries)
            inputs.add_file(locations.existing_file(given.file, at / "file"), given.column, given.limit)
            if given.sampling is not None:
                _state_sampling([entry[0] for entry in inputs.entries[before:]], given.sampling, at / "sampling")
        else:
            inputs.entries.append((item, at, f"input-{number}"))
    return inputs.fields()


def _state_sampling(rows: list[dict[str, Any]], sampling: Sampling, place: Place) -> None:
    if not (rollouts := [row for row in rows if "logprobs" in row]):
        raise place.invalid('beside "file", this says how its rollouts were sampled, and it has no "logprobs".')
    for row in rollouts:
        row["sampling"] = dict(row.get("sampling") or {}) | sampling.model_dump(exclude_unset=True)


def build_inputs(entries: Iterable[Entry]) -> tuple[Input, ...]:
    """Validate the entries. A repeated default name gets a number, and a repeated explicit name is an error."""
    parsed = [(_input(value, place, name), place, value.get("name") is not None) for value, place, name in entries]
    taken: set[str] = set()
    for item, place, _ in (entry for entry in parsed if entry[2]):
        if item.name in taken:
            raise (place / "name").error(f"two inputs are named {quote(item.name)}. Rename one.")
        taken.add(item.name)
    repeats: Counter[str] = Counter()
    inputs = []
    for item, _, named in parsed:
        name = item.name
        while not named and name in taken:
            repeats[item.name] += 1
            name = f"{item.name}-{repeats[item.name] + 1}"
        taken.add(name)
        inputs.append(item.model_copy(update={"name": name}))
    return tuple(inputs)


def _input(value: Any, place: Place, name: str) -> Input:
    if not isinstance(value, dict):
        raise place.invalid(f'an input is a mapping, such as {{"prompt": "Hello"}}, but found {describe(value)}.')
    item = with_media_found(place.parse(Input, {"name": name} | place.mapping(value, Input.model_fields)), place)
    try:
        json.dumps([item.messages, item.tools, item.chat_template_kwargs], ensure_ascii=False).encode()
    except UnicodeError:
        raise place.error("an escape from \\ud800 to \\udfff is half a pair. Give both halves.") from None
    except (TypeError, RecursionError) as error:  # Parquet has dates and bytes
        raise place.error(f"this chat cannot be sent as JSON: {error}.") from None
    return item
