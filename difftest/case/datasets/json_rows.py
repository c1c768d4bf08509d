"""Read JSON Lines, a JSON array, or a JSON object that holds an array."""

import io
import json
from collections.abc import Iterator
from itertools import chain, islice
from typing import Any

from difftest.case import json_text
from difftest.case.datasets.columns import is_known
from difftest.case.datasets.source import Row, Source
from difftest.case.wording import quote

_BLANK = "\ufeff \t\r\n"


def first_line(source: Source) -> str:
    """Return the start of the file's first line that is not blank."""
    start = source.head().decode(source.json_encoding(), "replace").lstrip(_BLANK)
    return start.replace("\r", "\n").partition("\n")[0].strip()


def object_in(line: str) -> dict[str, Any]:
    """Return the JSON object that is the whole of `line`, or {} if there is none."""
    try:
        return value if isinstance(value := json.loads(line), dict) else {}
    except (ValueError, RecursionError):
        return {}


def starts_with_a_row(source: Source) -> bool:
    """Return whether the first line is a JSON object with an input. The file is then JSON Lines, whatever its name."""
    return _has_input(object_in(first_line(source)), source)


def _has_input(value: dict[str, Any], source: Source) -> bool:
    return any(is_known(key, source.column) for key in value.keys() - {"prompts"})


def lines(source: Source) -> Iterator[Row]:
    for number, line in enumerate(source.lines(source.json_encoding()), start=1):
        if not line.strip():
            continue
        place = source.place(number)
        try:
            value = json_text.loads(line.strip())
        except json_text.DuplicateKey as error:
            raise place.error(str(error)) from None
        except (ValueError, RecursionError) as error:
            problem = error.msg if isinstance(error, json.JSONDecodeError) else error
            raise place.error(f'not valid JSON: {problem}. Write one per line, such as {{"prompt": "Hi"}}.') from None
        yield Row(value, place, number, is_json_line=True)


def document(source: Source) -> Iterator[Row]:
    """Read a .json file. Many hold JSON Lines, or several indented objects in a row."""
    start = first_line(source)
    if not start:
        return
    values = _parsed(source, "item") if start.startswith("[") else _objects(source)
    for number, value in enumerate(values, start=1):
        yield Row(value, source.row_place(number), number)


def _objects(source: Source) -> Iterator[Any]:
    """Return the file's objects or, if it is one object that wraps an array, the items of that array."""
    values = _parsed(source, "")
    first = list(islice(values, 1))
    if first and isinstance(first[0], dict) and not _has_input(first[0], source):
        lists = [key for key, item in first[0].items() if isinstance(item, list)]
        first += islice(values, 1)
        if len(first) == len(lists) == 1:  # as in {"version": 1, "data": [...]}
            source.remarks.append(f"Its rows are those under {quote(lists[0])}.")
            return iter(first[0][lists[0]])
    return chain(first, values)


def _parsed(source: Source, prefix: str) -> Iterator[Any]:
    import ijson

    encoding, count = source.json_encoding(), 0
    with source.opened() as file:
        try:
            text = io.TextIOWrapper(file, encoding)
            utf8 = ijson.from_iter(iter(lambda: text.read(2**16).encode(), b""))
            # Not `use_float`, with which an integer must fit in 64 bits, as a hash in an id column may not.
            for value in ijson.items(utf8, prefix, multiple_values=True, map_type=json_text.StreamedObject):
                yield json_text.plain(value)
                count += 1
        except json_text.DuplicateKey as error:
            raise source.row_place(count + 1).error(str(error)) from None
        except RecursionError:
            raise source.row_place(count + 1).error("its values are nested too deeply.") from None
        except UnicodeError:
            raise source.place().error("not valid Unicode text. Save the file as UTF-8.") from None
        except ijson.JSONError as error:
            problem = str(error).partition("\n")[0].rstrip(".")
            advice = "Look for a cut, a stray comma, single quotes, or NaN in place of null."
            raise source.row_place(count + 1).error(f"not valid JSON: {problem}. {advice}") from None
