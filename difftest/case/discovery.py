"""Find case files and their defaults, and give each case a unique name."""

import os
import re
from collections.abc import Sequence
from pathlib import Path, PurePath

from difftest.case.text_file import is_file, shown
from difftest.errors import BadUsage
from difftest.folder_kinds import ADAPTER_CONFIG

_SUFFIXES = (".yaml", ".yml")
_DEFAULTS = "difftest"
_MAX_NAME_BYTES = 120


def is_yaml(path: Path) -> bool:
    return path.suffix.lower() in _SUFFIXES


def is_defaults(path: Path) -> bool:
    return path.stem == _DEFAULTS and is_yaml(path)


def is_checkpoint(folder: Path) -> bool:
    try:
        names = os.listdir(folder)  # noqa: PTH208 (called once per case, and a glob is ten times slower)
    except OSError:
        names = []
    has_weights = any(name.endswith(".safetensors") for name in names)
    return is_file(folder / "config.json") or has_weights or ADAPTER_CONFIG in names


def is_case_file(path: Path, folder: Path) -> bool:
    """Return whether `path` is a case under `folder`. YAML files in hidden folders and checkpoints are not cases."""
    if not is_yaml(path) or is_defaults(path) or not path.is_relative_to(folder):
        return False
    inside = path.relative_to(folder)
    if any(part.startswith(".") for part in inside.parts):
        return False
    return not any(is_checkpoint(folder / parent) for parent in inside.parents[:-1])


def case_files(folder: Path) -> list[Path]:
    """Return the case files under `folder`, sorted. Symbolic links are followed, except those that form a loop."""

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
    """Return the difftest.yaml files that apply to `case`, outermost first.

    The search stops at the repository's root, because these files can run code.
    """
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
    """Return a unique name for each path: its last component, prefixed with as many parent folders as needed."""
    names = [_safe(path.name) for path in paths]
    for depth in range(2, max((len(path.parts) for path in paths), default=0) + 1):
        parents_by_name: dict[str, set[PurePath]] = {}
        for name, path in zip(names, paths, strict=True):
            parents_by_name.setdefault(name.casefold(), set()).add(PurePath(*path.parts[-depth:]).parent)
        names = [
            _safe("-".join(path.parts[-depth:])) if len(parents_by_name[name.casefold()]) > 1 else name
            for name, path in zip(names, paths, strict=True)
        ]
    return _numbered(names)


def _numbered(names: list[str]) -> list[str]:
    """Append a number to each name that repeats an earlier one, ignoring letter case."""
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
    """Return `name` in a form that is safe as a file name."""
    printable = "".join(char if char.isprintable() else "_" for char in re.sub(r"[/\\]", "_", name))
    return printable.encode()[-_MAX_NAME_BYTES:].decode(errors="ignore").lstrip(".") or "case"
