"""Open a file of inputs as a stream of bytes or lines, within the limit on size."""

import gzip
import io
import json
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any, NamedTuple, cast

from difftest.case.place import Place
from difftest.case.text_file import shown

MAX_MIB = 256
TOO_LARGE = f'larger than the limit of {MAX_MIB} MiB. Read only its first rows, with "limit" or --limit.'

_SAMPLE_BYTES = 200_000
_UNICODE = ("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32")
# What Excel's plain "CSV" is on Windows. Only one code page for each script, as a short text cannot tell two apart.
_CODE_PAGES = ("cp1252", "cp1251", "cp932", "cp949", "gb18030")
_UNDECODED = re.compile("[\0\udc80-\udcff]")
_NOT_TEXT = "not valid Unicode text. Save the file as UTF-8."


class Row(NamedTuple):
    value: Any
    place: Place
    number: int
    """The number in the input's default name: its line in a file of one input per line, or else its position."""
    is_json_line: bool = False
    is_rollout: bool = False
    """Whether the file's format holds only rollouts."""


@dataclass
class Source:
    """A file of inputs."""

    path: Path
    column: str | None = None
    """The column that the user named."""
    remarks: list[str] = field(default_factory=list)
    """What the reader decided about the file, for the result to say."""

    @property
    def _uncompressed(self) -> Path:
        return self.path.with_suffix("") if self.path.suffix.lower() == ".gz" else self.path

    @property
    def stem(self) -> str:
        return self._uncompressed.stem

    @property
    def suffix(self) -> str:
        return self._uncompressed.suffix.lower()

    def place(self, line: int | None = None) -> Place:
        return Place(shown(self.path), self.path.parent.resolve(), {(): line} if line else {})

    def row_place(self, number: int) -> Place:
        """Return the place of a row in a format that has no lines."""
        return Place(f"{shown(self.path)}, row {number}", self.path.parent.resolve())

    @contextmanager
    def opened(self) -> Iterator[IO[bytes]]:
        try:
            with self.path.open("rb") if self.path == self._uncompressed else gzip.open(self.path) as file:
                yield cast(IO[bytes], file)
        except (OSError, EOFError, zlib.error) as error:
            raise self.place().error(f"cannot be read: {getattr(error, 'strerror', None) or error}.") from None

    def head(self) -> bytes:
        with self.opened() as file:
            return file.read(_SAMPLE_BYTES)

    def json_encoding(self) -> str:
        return json.detect_encoding(self.head())

    def text_encoding(self) -> str:
        """Return the encoding of CSV or plain text, which unlike JSON need not be Unicode."""
        import chardet

        found = chardet.detect(self.head(), include_encodings=_UNICODE + _CODE_PAGES)["encoding"] or "ascii"
        if found.lower() not in _UNICODE:
            self.remarks.append(f"It is not Unicode, and was read as {found}.")
        return "utf-8" if found == "ascii" else found

    def lines(self, encoding: str) -> Iterator[str]:
        """Yield each line, with any line ending as a newline and without a byte-order mark."""
        room, number = MAX_MIB * 2**20, 0
        with self.opened() as file:
            # Decoding runs ahead of the lines. Escaping bad bytes delays the error until its line is asked for.
            text = io.TextIOWrapper(file, encoding, errors="surrogateescape")
            try:
                while line := text.readline(room + 1):
                    room, number = room - len(line), number + 1
                    if room < 0:
                        raise self.place().error(TOO_LARGE)
                    if _UNDECODED.search(line):
                        raise self.place(number).error(_NOT_TEXT)
                    yield line.lstrip("\ufeff")
            except UnicodeError:
                raise self.place().error(_NOT_TEXT) from None
