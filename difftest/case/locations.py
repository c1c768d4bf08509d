"""Resolve the case values that refer to checkpoints, files, interpreters and packages."""

import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from packaging.requirements import InvalidRequirement, Requirement

from difftest.case.place import Place
from difftest.case.text_file import is_file, is_folder
from difftest.case.wording import closest, quote
from difftest.folder_kinds import what_it_is

_HUB_ID = re.compile(r"(\w[\w.-]{0,95}/)?\w[\w.-]{0,95}", re.ASCII)
_FILE_SUFFIXES = (".yaml", ".yml", ".json", ".jsonl", ".safetensors")
_recorders: list[set[Path]] = []


@contextmanager
def recording() -> Iterator[set[Path]]:
    """Collect the files that cases and flags name inside this context, including any that is missing."""
    paths: set[Path] = set()
    _recorders.append(paths)
    try:
        yield paths
    finally:
        _recorders.pop()


def missing(kind: str, path: Path) -> str:
    """Return the message for a missing file or folder, suggesting a similar name in the same folder."""
    match = None
    with suppress(OSError):
        match = closest(path.name, (sibling.name for sibling in path.parent.iterdir() if sibling != path))
    return f"there is no {kind} {quote(path)}." + (f" Did you mean {quote(match)}?" if match else "")


def is_hub_id(text: str) -> bool:
    return bool(_HUB_ID.fullmatch(text)) and not text.lower().endswith(_FILE_SUFFIXES)


def checkpoint(text: str, place: Place) -> str:
    """Return an absolute folder or a hub id. An existing folder takes precedence."""
    path = place.path(text)
    if text.strip() and is_folder(path):
        return str(path)
    if text.strip() and (kind := what_it_is(path)):
        raise place.invalid(f"{quote(path)} is not a checkpoint's folder. {kind}")
    if is_file(path):
        raise place.invalid(f"{quote(path)} is a file. Give the checkpoint's folder.")
    if is_hub_id(text):
        return text
    if "://" in text or not text.strip():
        raise place.invalid('give a folder or a hub id, such as "openai-community/gpt2".')
    raise place.invalid(missing("folder", path))


def existing_file(text: str | Path, place: Place) -> Path:
    path = place.path(text)
    for paths in _recorders:
        paths.add(path)
    if not is_file(path):
        raise place.invalid(missing("file", path))
    return path


def patch(text: str, place: Place) -> str:
    """Return ``FILE:FUNCTION`` with the file's path made absolute."""
    file, _, function = text.rpartition(":")
    if not file or not function.strip().isidentifier():
        raise place.invalid(f'expected FILE:FUNCTION, such as "fix.py:apply", found {quote(text)}.')
    return f"{existing_file(file, place)}:{function.strip()}"


def interpreter(text: str, place: Place) -> Path:
    """Return the path of an interpreter, looking up a bare name on PATH.

    A missing interpreter is a problem with the machine and not with the case, so the runner reports it later.
    """
    path = place.path(text)
    on_path = None if "/" in text or is_file(path) else shutil.which(text)
    return Path(on_path).absolute() if on_path else path


def package(text: str, place: Place) -> str:
    """Return a pip requirement with any local path made absolute."""
    if re.match(r"[\w+]+://", text):
        return text
    name, at, target = (part.strip() for part in text.partition("@"))
    if at and "/" not in name and target.startswith((".", "/", "~")):
        return f"{name} @ {place.path(target).as_uri()}"
    if not text.endswith((".whl", ".tar.gz", ".zip")) or "://" in text:
        with suppress(InvalidRequirement):
            Requirement(text)
            return text
    if text.startswith("-") or not re.search(r"^[.~]|/|\.(whl|tar\.gz|zip)(\[.*\])?$", text):
        raise place.invalid(f'{quote(text)} is not a requirement or a path, such as "vllm==0.35.0" or "./vllm.whl".')
    return str(place.path(text))
