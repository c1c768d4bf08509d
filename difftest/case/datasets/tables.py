"""Read CSV, spreadsheets and Parquet."""

import csv
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from itertools import chain, islice
from typing import Any

from difftest.case.datasets.columns import is_known
from difftest.case.datasets.source import MAX_MIB, Row, Source
from difftest.case.wording import describe, quote

_DELIMITERS = ",;\t|"
_NO_DELIMITER = "\x1f"
_NAME = re.compile(r"([^\W\d]\w*)?")
_DATA = re.compile(r"^\d+$|[.?!]$|(\S+\s+){4}")
"""A number or a sentence, which the name of a column is not."""
_TITLE_ROWS = 20
"""How many rows are searched for the header, which may have a title above it."""

Record = tuple[int, Sequence[str]]
"""A row's line in the file, and its cells."""


def _is_header(line: str, delimiter: str, source: Source) -> bool:
    return any(is_known(cell.strip(' "\n'), source.column) for cell in line.split(delimiter))


def is_header_of_text(line: str, source: Source) -> bool:
    """Return whether a text file's first line is a header. In prose, unlike there, a space follows each comma."""
    delimiters = (each for each in _DELIMITERS if each == "\t" or f"{each} " not in line)
    return any(_is_header(line, each, source) for each in delimiters)


def separated(source: Source, lines: Iterator[str]) -> Iterator[Row]:
    """Read CSV. The header decides the delimiter, since prompts are full of commas and semicolons."""
    top = list(islice(lines, _TITLE_ROWS))
    if declared := re.fullmatch(r'"?sep=(.)"?\s*', "".join(top[:1])):  # Excel's way to name the delimiter
        top[0] = "\n"
    headers = (line for line in top if any(_is_header(line, each, source) for each in _DELIMITERS))
    header = next(headers, None) or next((line for line in top if line.strip()), "")
    unquoted = re.sub(r'"[^"]*"', '""', header)
    # A column's name may contain another delimiter, as in "prompt;notes, hints, links".
    fitting = [each for each in _DELIMITERS if _is_header(header, each, source)] or [*_DELIMITERS]
    delimiter = declared[1] if declared else max((_NO_DELIMITER, *fitting), key=unquoted.count)
    # A space after a delimiter is part of the prompt, unless the header has one after every delimiter too.
    padded = 0 < unquoted.count(delimiter) == unquoted.count(f"{delimiter} ")
    return _below_header(source, _records(source, chain(top, lines), delimiter, padded))


def _records(source: Source, lines: Iterable[str], delimiter: str, padded: bool) -> Iterator[Record]:
    csv.field_size_limit(MAX_MIB * 2**20)
    reader, line = csv.reader(lines, delimiter=delimiter, strict=True, skipinitialspace=padded), 1
    try:
        for cells in reader:
            yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        advice = 'A cell that starts with a quote must end with one, and a quote inside it is written "".'
        raise source.place(line).error(f"not valid CSV: {error}. {advice}") from None


def workbook(source: Source) -> Iterator[Row]:
    """Read the first sheet that has a known column, or else the first that is not empty."""
    from python_calamine import CalamineError, CalamineWorkbook

    def records(name: str) -> list[Record]:
        rows = book.get_sheet_by_name(name).to_python(skip_empty_area=False)
        return [(number, [*map(_cell_text, cells)]) for number, cells in enumerate(rows, start=1)]

    try:
        with source.opened() as file, closing(CalamineWorkbook.from_filelike(file)) as book:
            sheets = {name: rows for name in book.sheet_names if (rows := records(name))}
    except CalamineError as error:
        raise source.place().error(f"cannot be read as a spreadsheet: {error}. Save it again, or as CSV.") from None
    known = (name for name, rows in sheets.items() if _header_among(rows[:_TITLE_ROWS], source) is not None)
    name = next(chain(known, sheets), "")
    if len(sheets) > 1:
        source.remarks.append(f"Only the sheet {quote(name)} was read.")
    return _below_header(source, iter(sheets.get(name, ())))


def _cell_text(value: Any) -> str:
    if isinstance(value, bool):
        return str(value).upper()
    return str(int(value)) if isinstance(value, float) and value.is_integer() else str(value).replace("\r\n", "\n")


def _header_among(records: Sequence[Record], source: Source) -> int | None:
    """Return the index of the header. Below the first row, a row of data may have a cell such as "question" too."""
    for at, (_, cells) in enumerate(records):
        others = [cell.strip() for cell in cells if not is_known(cell, source.column)]
        if len(others) < len(cells) and not (at and any(map(_DATA.search, others))):
            return at
        if not (at or source.column) and len(others) > 1 and all(cell and _NAME.fullmatch(cell) for cell in others):
            return None  # a name above every column is not a title
    return None


def _below_header(source: Source, records: Iterator[Record]) -> Iterator[Row]:
    records = (record for record in records if any(cell.strip() for cell in record[1]))
    top: list[Record] = []
    for record in islice(records, _TITLE_ROWS):  # one at a time, so that no row past `limit` is parsed
        top.append(record)
        if _header_among(top, source) is not None:
            start = len(top) - 1
            break
    else:
        start = 0
    if not top:
        return
    line, header = top[start]
    names = [name.strip() for name in header]
    _check_header(source, line, names)
    if start:
        source.remarks.append(f"The rows above the header, on line {line}, were skipped.")
    names = [f"{name} ({at + 1})" if name and name in names[:at] else name for at, name in enumerate(names)]
    number = width = 0
    for line, cells in chain(top[start + 1 :], records):
        if cells == header:
            source.remarks.append("Rows that repeat the header were skipped.")
            continue
        number, width = number + 1, width or max(len(cells), len(names))
        # Some programs end every row with a delimiter. One row that is longer than the first has had its text cut.
        if any(cell.strip() for cell in cells[len(names) - (len(cells) > width) :]):
            problem = f"this row has {len(cells)} cells, and the header {len(names)}."
            raise source.place(line).error(f"{problem} Put text that contains the delimiter in double quotes.")
        if any(cell.strip() and not name for name, cell in zip(names[1:], cells[1:], strict=False)):
            source.remarks.append("Text in a column without a name was ignored.")  # the first would be pandas' index
        row = {name: cell or None for name, cell in zip(names, cells, strict=False) if name}
        yield Row(dict.fromkeys(filter(None, names)) | row, source.place(line), number)


def _check_header(source: Source, line: int, names: list[str]) -> None:
    known = [name.casefold() for name in names if is_known(name, source.column)]
    if twice := next((name for name in known if known.count(name) > 1), None):
        raise source.place(line).error(f"two columns are named {quote(twice)}. Rename one.")
    # Without this, a file with no header would lose its first prompt.
    doubtful = [name for name in names if len(names) == 1 or not _NAME.fullmatch(name)]
    doubtful = doubtful or ([] if all(names[1:]) else names)  # a title, or the upper row of two
    if doubtful and not known and not source.column:
        problem = f"cannot tell whether {describe(max(doubtful, key=len))} is a header or a prompt."
        raise source.place(line).error(
            f'{problem} Put the header "prompt" above it, or name the column with "column" or --column.'
        )


def parquet(source: Source) -> Iterator[Row]:
    import pyarrow
    import pyarrow.parquet

    try:
        with source.opened() as file:
            table = pyarrow.parquet.ParquetFile(file, buffer_size=2**20, pre_buffer=False)
            batches = table.iter_batches(batch_size=64, use_threads=False)
            rows = (row for batch in batches for row in batch.to_pylist(maps_as_pydicts="strict"))
            for number, row in enumerate(rows, start=1):
                yield Row({key: _without_nulls(value) for key, value in row.items()}, source.row_place(number), number)
    except pyarrow.ArrowException as error:
        problem = str(error).partition("\n")[0].rstrip(".")
        raise source.place().error(f"cannot be read as Parquet: {problem}.") from None


def _without_nulls(value: Any) -> Any:
    """Drop null fields. Parquet gives each struct of a column the fields of all the others."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return [*map(_without_nulls, value)] if isinstance(value, list) else value
