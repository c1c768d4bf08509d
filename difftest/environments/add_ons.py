"""Small packages that are installed beside a managed environment, so that adding one does not orphan it."""

import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path

from packaging.requirements import Requirement

from difftest.environments import catalogue
from difftest.environments.cache import cache_dir, file_name
from difftest.environments.interpreter import installed_version
from difftest.environments.uv_process import Uv
from difftest.errors import CouldNotTest


def folders(engine: str, python: Path) -> list[Path]:
    """Return the folders to put on the path of `python`. An interpreter that difftest does not manage has none."""
    if not python.is_relative_to(cache_dir() / "environments"):
        return []
    wanted = (_folder(python, requirement) for requirement in catalogue.ADD_ONS.get(engine, ()))
    return [folder for folder in wanted if folder.is_dir()]


def install(engine: str, python: Path, progress: Callable[[str], None]) -> None:
    """Install the add-ons that the environment lacks. One that fails is reported, since most cases need none."""
    for requirement in catalogue.ADD_ONS.get(engine, ()):
        folder = _folder(python, requirement)
        if folder.is_dir() or installed_version(python, Requirement(requirement).name, pythonpath=""):
            continue
        folder.parent.mkdir(exist_ok=True)
        draft = Path(tempfile.mkdtemp(prefix=".draft-", dir=folder.parent))
        uv = Uv(requirement, cache_dir() / "logs" / f"{folder.name}.log", progress)
        try:
            uv.run("pip", "install", "--python", str(python), "--no-deps", "--target", str(draft), requirement)
            draft.chmod(folder.parent.stat().st_mode)
            draft.rename(folder)
        except CouldNotTest as error:
            progress(f"{error}\nCases that need {requirement} will say so.")
        finally:
            shutil.rmtree(draft, ignore_errors=True)


def _folder(python: Path, requirement: str) -> Path:
    return python.parents[2] / "add-ons" / file_name(requirement)
