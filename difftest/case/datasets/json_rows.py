"""Read JSON Lines, a JSON array, or a JSON object that holds an array."""

import io
import json
from collections import Counter
from collections.abc import Iterator
from typing import Any

from difftest.case.datasets.columns import is_known
from difftest.case.datasets.source import Row, Source
from difftest.case.wording import quote

_BLANK = "\ufeff \t\r\n"


def first_line(source: Source) -> str:
    """Return the start of the file's first line that is not blank."""
    return source.head().decode(source.json_encoding(), "replace").lstrip(_BLANK).partition("\n")[0].strip()


def lines(source: Source) -> Iterator[Row]:
    for number, line in enumerate(source.lines(source.json_encoding()), start=1):
        if not line.strip():
            continue
        place = source.place(number)
        try:
            value = json.loads(line.strip(), object_pairs_hook=_without_duplicates)
        except (ValueError, RecursionError) as error:
            problem = error.msg if isinstance(error, json.JSONDecodeError) else error
            raise place.error(f'not valid JSON: {problem}. Write one per line, such as {{"prompt": "Hi"}}.') from None
        yield Row(value, place, number)


def document(source: Source) -> Iterator[Row]:
    """Read a .json file. Many hold JSON Lines, or several indented objects in a row."""
    start = first_line(source)
    if not start:
        return
    values = _parsed(source, "item") if start.startswith("[") else _objects(source)
    for number, value in enumerate(values, start=1):
        yield Row(value, source.row_place(number), number)


def _objects(source: Source) -> Iterator[Any]:
    for value in _parsed(source, ""):
        plain = not isinstance(value, dict) or any(is_known(key, source.column) for key in value.keys() - {"prompts"})
        lists = [] if plain else [key for key, item in value.items() if isinstance(item, list)]
        if len(lists) == 1:  # as in {"version": 1, "data": [...]}
            source.remarks.append(f"Its rows are those under {quote(lists[0])}.")
            yield from value[lists[0]]
        else:
            yield value


def _parsed(source: Source, prefix: str) -> Iterator[Any]:
    import ijson

    encoding, count = source.json_encoding(), 0
    with source.opened() as file:
        try:
            text = io.TextIOWrapper(file, encoding)
            utf8 = ijson.from_iter(iter(lambda: text.read(2**16).encode(), b""))
            for value in ijson.items(utf8, prefix, use_float=True, multiple_values=True):
                count += 1
                yield value
        except UnicodeError:
            raise source.place().error("not valid Unicode text. Save the file as UTF-8.") from None
        except ijson.JSONError as error:
            problem = str(error).partition("\n")[0].rstrip(".")
            raise source.row_place(count + 1).error(f"not valid JSON: {problem}.") from None


def _without_duplicates(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    entries = dict(pairs)
    if len(entries) < len(pairs):
        raise ValueError(f"duplicate key {quote(Counter(key for key, _ in pairs).most_common(1)[0][0])}")
    return entries
