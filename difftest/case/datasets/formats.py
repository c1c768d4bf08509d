"""Choose the reader for a file of inputs, and read plain text."""

import re
from collections.abc import Callable, Iterator
from itertools import chain

from difftest.case.datasets import dumps, json_rows, tables
from difftest.case.datasets.source import Row, Source

_LFS_POINTER = b"version https://git-lfs"


def rows(source: Source) -> Iterator[Row]:
    """Return the file's rows. They are read as they are asked for, except from a spreadsheet."""
    if source.head().startswith(_LFS_POINTER):
        raise source.place().error("is a Git LFS pointer, not the data. Run `git lfs pull` in its folder.")
    if json_rows.starts_with_a_row(source):
        return json_rows.lines(source)
    if reader := _READERS.get(source.suffix):
        return reader(source)
    if json_rows.first_line(source).startswith("{"):
        return json_rows.lines(source)
    if not source.suffix:
        return _text(source)
    raise source.place().error(f"cannot tell its format. The name must end in one of: {', '.join(_READERS)}.")


def _text(source: Source) -> Iterator[Row]:
    """Read one prompt per line. A .txt file may also be JSON, or a table with a header."""
    lines = source.lines(source.text_encoding())
    top = []
    for line in lines:
        top.append(line)
        if line.strip():
            break
    first, lines = "".join(top[-1:]), chain(top, lines)
    if json_rows.object_in(first):
        return json_rows.lines(source)
    if re.match(r'\s*([\[{]\s*$|\[\s*\{\s*")', first):
        return _json_lines(source) if "[" in first else json_rows.document(source)
    if source.column or tables.is_header_of_text(first, source):
        return tables.separated(source, lines)
    numbered = ((number, line.removesuffix("\n")) for number, line in enumerate(lines, start=1) if line.strip())
    return (Row(line, source.place(number), number) for number, line in numbered)


def _json_lines(source: Source) -> Iterator[Row]:
    """Read JSON Lines, unless the file is one array. A line may be an array too, but then it is a chat."""
    start = json_rows.first_line(source)
    is_array = start.startswith("[") and not re.match(r'\[\s*\{\s*"(role|content)"', start)
    return json_rows.document(source) if is_array else json_rows.lines(source)


def _csv(source: Source) -> Iterator[Row]:
    return tables.separated(source, source.lines(source.text_encoding()))


_READERS: dict[str, Callable[[Source], Iterator[Row]]] = {
    **dict.fromkeys((".jsonl", ".ndjson"), _json_lines),
    ".json": json_rows.document,
    **dict.fromkeys((".csv", ".tsv"), _csv),
    **dict.fromkeys((".xlsx", ".xls", ".ods"), tables.workbook),
    ".parquet": tables.parquet,
    ".txt": _text,
    **dict.fromkeys((".pt", ".dp", ".pkl"), dumps.pickled),
    ".bin": dumps.packed,
}
