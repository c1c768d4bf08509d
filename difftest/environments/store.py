"""Managed environments on disk.

Each is a folder that holds a virtual environment and a receipt. The receipt is written last, in one step, and is
removed first. So a folder without one is left over from an interrupted install or removal, and is never used.
"""

import json
import shutil
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path

from difftest.environments.cache import cache_dir, locked, unwritable
from difftest.environments.recipe import Recipe

RECEIPT = "receipt.json"


@dataclass(frozen=True)
class Environment:
    python: Path
    version: str
    packages: tuple[str, ...]
    gpu: bool


@dataclass(frozen=True)
class Stored:
    name: str
    engine: str
    version: str | None
    environment: Environment | None  # None if it is unfinished


def folder(name: str) -> Path:
    return cache_dir() / "environments" / name


def lock(name: str, progress: Callable[[str], None]) -> AbstractContextManager[None]:
    return locked(name, f"Waiting for another difftest, which is installing or removing {name}", progress)


def finished(name: str) -> Environment | None:
    """Return the environment if it is completely installed and usable."""
    try:
        receipt = json.loads((folder(name) / RECEIPT).read_text())
        python = folder(name) / receipt["python"]
        environment = Environment(python, receipt["version"], tuple(receipt["packages"]), receipt["gpu"])
    except (OSError, ValueError, KeyError, TypeError):
        return None
    # The interpreter is a symlink, which dangles once its base Python is removed.
    return environment if python.exists() else None


def finish(recipe: Recipe, python: Path, version: str) -> Environment:
    """Write the receipt that marks the environment as installed."""
    home = folder(recipe.name)
    packages = tuple(map(str, recipe.packages))
    receipt = {"python": str(python.relative_to(home)), "version": version, "packages": packages, "gpu": recipe.gpu}
    draft = home / f"{RECEIPT}.draft"
    draft.write_text(json.dumps(receipt, indent=2))
    draft.replace(home / RECEIPT)
    return Environment(python, version, packages, recipe.gpu)


def stored() -> list[Stored]:
    """List the environments in the cache, including unfinished ones."""
    found = []
    for path in sorted((cache_dir() / "environments").glob("*-*-*")):
        engine, asked, _ = path.name.rsplit("-", 2)
        environment = finished(path.name)
        version = environment.version if environment else None if asked == "packages" else asked
        found.append(Stored(path.name, engine, version, environment))
    return found


def remove(name: str, progress: Callable[[str], None]) -> None:
    with lock(name, progress):
        try:
            (folder(name) / RECEIPT).unlink(missing_ok=True)
            if folder(name).exists():
                shutil.rmtree(folder(name))
        except OSError as error:
            raise unwritable(error) from error
