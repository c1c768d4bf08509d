"""Fingerprint a checkpoint's files, and any files elsewhere that its configs and index point to."""

from __future__ import annotations

import ast
import re
from pathlib import Path

from difftest.checkpoint.folder import read_json
from difftest.runner.store import named
from difftest.runner.store.fingerprint import Fingerprint

_OTHER_REPOSITORY = re.compile(r'"[\w.-]+/[\w.-]+--[\w.]+"')
_PATH_SETTING = re.compile(r'"(?!_?name_or_path")(\w*(?:path|file|dir|model|tower|encoder)\w*)"\s*:\s*"([^"]*/[^"]*)"')
"""A config entry that may hold a path. `name_or_path` is excluded, because loading overwrites it."""
_FETCHES = re.compile(r"from_pretrained|\w*download\w*|cached_files?|urlopen|urlretrieve|\w+_from_url|get_kernel")


def fingerprint(folder: Path, *, with_code: bool) -> Fingerprint:
    """Fingerprint the checkpoint in `folder`. `with_code` means that its remote code may run."""
    found = Fingerprint()
    found.add_folder(folder, lambda path: not re.fullmatch(r"\..*|reports", Path(path).name))
    try:
        for shard in _shards(folder):
            found.add_file(folder / shard)
        for config in sorted(path for path in folder.glob("*config.json") if path.is_file()):
            text = config.read_text(encoding="utf-8", errors="replace")
            for name, value in _PATH_SETTING.findall(text):
                for place in dict.fromkeys([value, str(folder / value)]):
                    named.add(found, name, place)
            if with_code and _OTHER_REPOSITORY.search(text):
                found.incomplete = "the checkpoint takes code from another repository"
        if with_code and (fetching := [path for path in sorted(folder.rglob("*.py")) if _fetches(path)]):
            found.incomplete = f"the checkpoint's {fetching[0].name} may load files from elsewhere"
    except OSError as error:
        found.incomplete = f"{error.filename} cannot be read"
    if (folder / "adapter_config.json").exists():
        found.incomplete = "the checkpoint is an adapter, whose base model is elsewhere"
    return found


def _shards(folder: Path) -> list[str]:
    """Return the indexed shards outside the top folder. They may be in a hidden folder or outside the checkpoint."""
    names: set[str] = set()
    for index in folder.glob("*.index.json"):
        try:
            shards = read_json(index).get("weight_map")
        except ValueError:
            continue
        names.update(map(str, shards.values() if isinstance(shards, dict) else ()))
    return sorted(name for name in names if "/" in name)


def _fetches(file: Path) -> bool:
    """Return whether a Python file may load files from elsewhere.

    Only attributes and imports are checked, because nearly every model's docstring mentions `from_pretrained`.
    """
    try:
        nodes = list(ast.walk(ast.parse(file.read_bytes())))
    except (SyntaxError, ValueError, RecursionError):
        return True  # the engine's Python may be newer
    names = [node.name for node in nodes if isinstance(node, ast.alias)]
    names += [node.attr for node in nodes if isinstance(node, ast.Attribute) and not _is_super(node.value)]
    return any(map(_FETCHES.fullmatch, names))


def _is_super(node: ast.expr) -> bool:
    return isinstance(node, ast.Call) and isinstance(node.func, ast.Name) and node.func.id == "super"
