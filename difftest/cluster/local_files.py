"""The local files that a case names, and the same case or result where they lie elsewhere."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from difftest.case import Setup
from difftest.environments.packages import read_package
from difftest.errors import CouldNotTest
from difftest.trace.records import map_text


def with_file_urls(setup: Setup) -> Setup:
    """Spell each local package as a file URL, which `Setup.map_files` finds. Call it on the driver."""
    packages = [*map(read_package, setup.packages)]
    for package in (package for package in packages if package.content):
        if any(path.is_dir() for path in Setup(name="", engine="", packages=(package.requirement,)).files):
            raise CouldNotTest(f'"packages": {package} is a folder, which --ray does not send. Build a wheel of it.')
    return setup.model_copy(update={"packages": tuple(package.requirement for package in packages)})


def replace_paths(value: Any, places: Mapping[Path, Path]) -> Any:
    """A copy of some text or of a result, which names each of `places` by its counterpart."""

    def renamed(text: str) -> str:
        for there, here in places.items():
            text = text.replace(str(there), str(here))
        return text

    return map_text(value, renamed)
