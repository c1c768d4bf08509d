"""The local files that a case names, and the same case or result where they lie elsewhere."""

import dataclasses
import re
from collections.abc import Callable, Mapping
from enum import Enum
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

from difftest.case import Case, Setup
from difftest.environments.packages import read_package
from difftest.errors import CouldNotTest

_FILE_URL = re.compile(r"file:///[^\s\[;]+")


def with_file_urls(case: Case) -> Case:
    """Spells each local package in the one way that `moved` knows. It reads them, so it is for the driver."""

    def spelt(text: str) -> str:
        package = read_package(text)
        url = _FILE_URL.search(package.requirement) if package.content else None
        if url and _path_of(url[0]).is_dir():
            raise CouldNotTest(f'"packages": {package} is a folder, which --ray does not send. Build a wheel of it.')
        return package.requirement

    return _with_setups(case, lambda setup: setup.model_copy(update={"packages": tuple(map(spelt, setup.packages))}))


def local_paths(case: Case) -> list[Path]:
    found: dict[Path, Path] = {}
    moved(case, lambda path: found.setdefault(path, path))
    return list(found)


def moved(case: Case, to: Callable[[Path], Path]) -> Case:
    """An interpreter cannot travel, so `python` stays as it is, and so does whatever `args` and `env` point at."""

    def model(name: Any) -> Any:
        return str(to(Path(name))) if isinstance(name, str) and Path(name).is_absolute() else name

    def setup(old: Setup) -> Setup:
        file, _, function = (old.patch or "").rpartition(":")
        packages = (_FILE_URL.sub(lambda url: to(_path_of(url[0])).as_uri(), text) for text in old.packages)
        patch = old.patch and f"{to(Path(file))}:{function}"
        return old.model_copy(update={"patch": patch, "packages": tuple(packages), "model": model(old.model)})

    inputs = case.inputs and tuple(old.model_copy(update={"images": tuple(map(to, old.images))}) for old in case.inputs)
    return _with_setups(case, setup).model_copy(update={"model": model(case.model), "inputs": inputs})


def respelt(value: Any, places: Mapping[Path, Path]) -> Any:
    """A copy of some text or of a result, which names each of `places` by its counterpart."""
    if isinstance(value, str) and not isinstance(value, Enum):
        for there, here in places.items():
            value = value.replace(str(there), str(here))
        return value
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        fields = dataclasses.fields(value)
        return dataclasses.replace(value, **{f.name: respelt(getattr(value, f.name), places) for f in fields})
    if isinstance(value, dict):
        return {key: respelt(item, places) for key, item in value.items()}
    return [respelt(item, places) for item in value] if isinstance(value, list | tuple) else value


def _with_setups(case: Case, change: Callable[[Setup], Setup]) -> Case:
    engines = case.engines and tuple(map(change, case.engines))
    return case.model_copy(update={"engines": engines, "reference": change(case.reference)})


def _path_of(url: str) -> Path:
    return Path(unquote(urlsplit(url).path))
