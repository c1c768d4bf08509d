"""Read the ``inputs`` key, and the JSON Lines files that it names."""

import json
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any

from difftest.case import locations
from difftest.case.model import Frozen, Input
from difftest.case.place import Place
from difftest.case.text_file import read_text, shown
from difftest.case.values import Positive, Text
from difftest.case.wording import describe, quote

MAX_MIB = 256

Entry = tuple[Any, Place, str]
"""An input as written, its place, and its default name."""


class _InputFile(Frozen):
    file: Text
    limit: Positive | None = None


def read_inputs(value: Any, place: Place) -> tuple[Input, ...]:
    if isinstance(value, dict):
        return build_inputs(_expand(value, place, "input-1"))
    if not isinstance(value, list) or not value:
        raise place.invalid("expected a list of one input or more, such as [{prompt: Hello}].")
    expanded = (_expand(item, place / index, f"input-{index + 1}") for index, item in enumerate(value))
    return build_inputs(entry for entries in expanded for entry in entries)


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


def file_entries(path: Path, limit: int | None = None) -> list[Entry]:
    """Return the first `limit` entries of a JSON Lines file, or all of them."""
    entries = list(islice(_lines(path), limit))
    if not entries:
        raise Place(shown(path), path.parent).error('has no inputs. Write one per line, such as {"prompt": "Hello"}.')
    return entries


def _expand(value: Any, place: Place, name: str) -> list[Entry]:
    if not isinstance(value, dict) or "file" not in value:
        return [(value, place, name)]
    source = place.parse(_InputFile, value)
    return file_entries(locations.existing_file(source.file, place / "file"), source.limit)


def _lines(path: Path) -> Iterator[Entry]:
    origin, folder = shown(path), path.parent.resolve()
    # Not splitlines(), which also breaks at separators that JSON allows inside a string.
    for number, line in enumerate(read_text(path, MAX_MIB).split("\n"), start=1):
        if not line.strip():
            continue
        place = Place(origin, folder, {(): number})
        try:
            value = json.loads(line.lstrip("\ufeff"), object_pairs_hook=_without_duplicates)
        except (ValueError, RecursionError) as error:
            problem = error.msg if isinstance(error, json.JSONDecodeError) else error
            raise place.error(f'not valid JSON: {problem}. Write one per line, such as {{"prompt": "Hi"}}.') from None
        if isinstance(value, dict) and type(value.get("name")) is int:
            value["name"] = str(value["name"])
        yield value, place, f"{path.stem}-{number}"


def _without_duplicates(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    entries = dict(pairs)
    if len(entries) < len(pairs):
        raise ValueError(f"duplicate key {quote(Counter(key for key, _ in pairs).most_common(1)[0][0])}")
    return entries


def _input(value: Any, place: Place, name: str) -> Input:
    if not isinstance(value, dict):
        raise place.invalid(f'an input is a mapping, such as {{"prompt": "Hello"}}, but found {describe(value)}.')
    item = place.parse(Input, {"name": name} | place.mapping(value, Input.model_fields))
    images = tuple(locations.existing_file(path, place / "images" / index) for index, path in enumerate(item.images))
    return item.model_copy(update={"images": images})
