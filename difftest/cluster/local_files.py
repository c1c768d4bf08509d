"""Translate the local paths in a case or a result between the driver's machine and a node."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from difftest.case import Setup
from difftest.environments.packages import read_package
from difftest.errors import CouldNotTest
from difftest.trace.records import map_text


def with_file_urls(setup: Setup) -> Setup:
    """Rewrite each local package as a file URL, which `Setup.map_files` recognises. Call this on the driver."""
    packages = [*map(read_package, setup.packages)]
    for package in (package for package in packages if package.content):
        if any(path.is_dir() for path in Setup(name="", engine="", packages=(package.requirement,)).files):
            raise CouldNotTest(f'"packages": {package} is a folder, which --ray does not send. Build a wheel of it.')
    return setup.model_copy(update={"packages": tuple(package.requirement for package in packages)})


def replace_paths(value: Any, places: Mapping[Path, Path]) -> Any:
    """Return a copy of a text or a result in which each key of `places` is replaced with its value."""

    def renamed(text: str) -> str:
        for there, here in places.items():
            text = text.replace(str(there), str(here))
        return text

    return map_text(value, renamed)
