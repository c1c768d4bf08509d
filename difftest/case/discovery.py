"""Find case files and their defaults, and give each case a name of its own."""

import os
import re
from collections.abc import Sequence
from pathlib import Path, PurePath

from difftest.case.text_file import is_file, shown
from difftest.errors import BadUsage

_SUFFIXES = (".yaml", ".yml")
_DEFAULTS = "difftest"
_MAX_NAME_BYTES = 120


def is_yaml(path: Path) -> bool:
    return path.suffix.lower() in _SUFFIXES


def is_defaults(path: Path) -> bool:
    return path.stem == _DEFAULTS and is_yaml(path)


def is_checkpoint(folder: Path) -> bool:
    try:
        names = os.listdir(folder)  # noqa: PTH208 (this is asked once for each case, and a glob costs ten times as much)
    except OSError:
        names = []
    return is_file(folder / "config.json") or any(name.endswith(".safetensors") for name in names)


def is_case_file(path: Path, folder: Path) -> bool:
    """Whether ``path`` is one of the cases of ``folder``. A checkpoint kept among them may have YAML of its own."""
    if not is_yaml(path) or is_defaults(path) or not path.is_relative_to(folder):
        return False
    inside = path.relative_to(folder)
    if any(part.startswith(".") for part in inside.parts):
        return False
    return not any(is_checkpoint(folder / parent) for parent in inside.parents[:-1])


def case_files(folder: Path) -> list[Path]:
    def refuse(error: OSError) -> None:
        raise BadUsage(f"{error.filename}: cannot be read: {error.strerror}.")

    found: list[Path] = []
    for parent, folders, files in os.walk(folder, onerror=refuse, followlinks=True):
        here = Path(parent)
        above = {path.resolve() for path in (here, *here.parents)}
        folders[:] = [name for name in folders if not name.startswith(".") and (here / name).resolve() not in above]
        found += [here / name for name in files if is_case_file(here / name, folder)]
    return sorted(found)


def defaults_files(case: Path) -> list[Path]:
    """Farthest first. The search ends at a repository's root, since these files can run code."""
    found: list[Path] = []
    for folder in case.parents:
        here = [path for suffix in _SUFFIXES if is_file(path := folder / (_DEFAULTS + suffix))]
        if len(here) > 1:
            raise BadUsage(f"{shown(here[0])}: {here[1].name} is in the same folder. Keep one.")
        found = here + found
        if os.path.lexists(folder / ".git"):
            break
    return found


def unique_names(paths: Sequence[PurePath]) -> list[str]:
    """Each path's last part, led by as many of its folders as tell it from the others."""
    names = [_safe(path.name) for path in paths]
    for depth in range(2, max((len(path.parts) for path in paths), default=0) + 1):
        rivals: dict[str, set[PurePath]] = {}
        for name, path in zip(names, paths, strict=True):
            rivals.setdefault(name.casefold(), set()).add(PurePath(*path.parts[-depth:]).parent)
        names = [
            _safe("-".join(path.parts[-depth:])) if len(rivals[name.casefold()]) > 1 else name
            for name, path in zip(names, paths, strict=True)
        ]
    return _numbered(names)


def _numbered(names: list[str]) -> list[str]:
    reserved = {name.casefold() for name in names}
    seen: set[str] = set()
    unique = []
    for name in names:
        candidate, number = name, 1
        while name.casefold() in seen and candidate.casefold() in reserved:
            number += 1
            candidate = f"{name}-{number}"
        seen.add(name.casefold())
        reserved.add(candidate.casefold())
        unique.append(candidate)
    return unique


def _safe(name: str) -> str:
    printable = "".join(char if char.isprintable() else "_" for char in re.sub(r"[/\\]", "_", name))
    return printable.encode()[-_MAX_NAME_BYTES:].decode(errors="ignore").lstrip(".") or "case"
