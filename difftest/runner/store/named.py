"""Fingerprint the files that a setup names: its patch, and any path in its args or environment variables."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

from difftest.case import Setup
from difftest.runner.store import machine
from difftest.runner.store.fingerprint import Fingerprint, walk

_MAX_FILES = 10_000
_REMOTE = re.compile(r"\w+://.*|[\w.-]+/[\w.-]+")
_MODEL_ARGUMENT = re.compile(r"(.*_)?(tokenizer|model|paths?)")
_ENGINE_VARIABLE = re.compile(r"(VLLM|SGLANG|SGL)_\w+")
_NOT_AN_INPUT = re.compile(r"PATH|PYTHONPATH|LD_LIBRARY_PATH|\w*(CACHE|HOME|TMP)\w*")
"""Variables whose folders are fingerprinted elsewhere, or are written to by a run."""


def fingerprint(setup: Setup) -> Fingerprint:
    found = Fingerprint()
    if file := setup.patch_file:
        # The patch's other reads are recorded at run time as absolute paths, which depend on the current folder.
        found.add(str(Path.cwd()))
        for path in (file, *sorted(file.parent.glob("*.safetensors"))):
            found.add_file(path)
    for name, value in _texts("", setup.args):
        if not add(found, name, value) and (_REMOTE.fullmatch(value) or _MODEL_ARGUMENT.fullmatch(name)):
            found.incomplete = f'"{name}" in the args names something that is not on this disk'
        for part in _parts(value):
            if os.path.isfile(part) or ("/" in part.strip("/") and part != value):  # noqa: PTH113
                add(found, name, part)
    for name, value in machine.variables(setup.env).items():
        folders = (name in setup.env or _ENGINE_VARIABLE.fullmatch(name)) and not _NOT_AN_INPUT.fullmatch(name)
        for part in _parts(value):
            if folders or os.path.isfile(part):  # noqa: PTH113 (Path's raises on a long text)
                add(found, name, part)
    return found


def _parts(value: str) -> list[str]:
    """Return the substrings that could be paths: in a list, in JSON, after "name=", or before ":function"."""
    pieces = [value, *re.split(r"""[:,;="']""", value), *re.split(r"""[:,;="'\s]""", value)]
    return [os.path.expanduser(piece) for piece in dict.fromkeys(pieces) if piece]  # noqa: PTH111


def add(found: Fingerprint, name: str, value: str) -> bool:
    """Add the file or folder at `value`, the value of the setting `name`. Return whether that path exists."""
    path = os.path.expanduser(value)  # noqa: PTH111 (Path's raises on ~nobody)
    if not os.path.exists(path):  # noqa: PTH110
        return False
    path = str(Path(path).absolute())
    files = [*islice(walk(path, lambda folder: not folder.endswith("/.git")), _MAX_FILES + 1)]
    if len(files) > _MAX_FILES:
        found.incomplete = f'"{name}" names a folder of more than {_MAX_FILES:,} files'
        return True
    for file in (path, *files):
        found.add_file(file)
    return True


def _texts(name: str, value: Any) -> Iterator[tuple[str, str]]:
    """Yield each string nested in `value`, with its nearest key."""
    if isinstance(value, dict):
        for key, item in value.items():
            yield from _texts(str(key), item)
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _texts(name, item)
    elif isinstance(value, str) and value:
        # A path can also be part of a string: in JSON, after "name=", or before a sharded file's rank pattern.
        yield name, value
        yield from ((name, inner) for inner in re.findall(r'(?<=["=])[^"=]*/[^"=]*', value))
        if "%" in value and "/" in value:
            yield name, value.rpartition("/")[0]
