"""Fingerprint all the code that an interpreter could import, without importing any of it."""

from __future__ import annotations

import json
import os
import re
import subprocess
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from difftest.errors import CouldNotTest
from difftest.runner.store.fingerprint import Fingerprint, walk

_INSTALLED = ("site-packages", "dist-packages")
_CODE = re.compile(r".*\.(py|pyc|pyx|pth|c|cc|cpp|cu|cuh|h|hpp|hip|inl|ptx|cubin|dylib|so(\.\d+)*)")
"""Code files, including the sources that an engine compiles at run time."""
_LIBRARY = re.compile(r".*\.(dylib|so(\.\d+)*)")
_METADATA_FOLDERS = (".dist-info", ".egg-info")

# An editable install may be found through an import hook, in which case it is not under any sys.path entry.
_QUERY_SCRIPT = """
import glob, json, os, sys, sysconfig
from importlib import util
from urllib.parse import unquote, urlparse

names, projects = set(sys.argv[1:]), []
for entry in sys.path:
    for origin in glob.glob(os.path.join(glob.escape(entry), "*.dist-info", "direct_url.json")):
        about, listed = json.load(open(origin)), os.path.join(os.path.dirname(origin), "top_level.txt")
        if about.get("dir_info", {}).get("editable"):
            projects.append(unquote(urlparse(about["url"]).path))
            names.update(open(listed).read().split() if os.path.exists(listed) else ())
specs = [util.find_spec(name) for name in sorted(names) if name.isidentifier()]
packages = [path for spec in specs if spec for path in spec.submodule_search_locations or [spec.origin] if path]
path, prefixes = [os.path.abspath(entry) for entry in sys.path], sorted({sys.prefix, sys.base_prefix})
print("\\n" + json.dumps([sys.version, sysconfig.get_path("stdlib"), path, prefixes, projects, packages]))
"""


@dataclass(frozen=True)
class Code:
    """Where an interpreter finds its code."""

    version: str
    standard: str
    path: list[str]
    prefixes: list[str]
    projects: list[str]
    """The folders of its editable installs."""
    packages: list[str]
    """The locations of the package that was asked for, and of the editable installs' packages."""

    @property
    def roots(self) -> list[str]:
        return [*dict.fromkeys([*self.path, *self.projects])]

    def is_installed(self, root: str) -> bool:
        return Path(root).name in _INSTALLED or Path(root).is_relative_to(self.standard)

    def named(self, package: str) -> list[str]:
        return [location for location in self.packages if Path(location).name == package]


def locate(python: Path, env: Mapping[str, str], package: str) -> Code:
    try:
        answer = subprocess.run(
            [python, "-c", _QUERY_SCRIPT, package],
            env={**os.environ, **env, "PYTHONSAFEPATH": "1"},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=120,
            check=True,
        )
        return Code(*json.loads(answer.stdout.splitlines()[-1]))
    except (OSError, subprocess.SubprocessError, ValueError, IndexError):
        raise CouldNotTest(f"The packages of {python} could not be listed.") from None


def fingerprint(python: Path, env: Mapping[str, str], package: str) -> Fingerprint:
    """Fingerprint checkouts and the Python files of `package` by content, and other installed files by stamp."""
    found = Fingerprint()
    try:
        code = locate(python, env, package)
        found.add(str(python), code.version, code.path)
        found.add_installed(str(python))
        for prefix in code.prefixes:  # conda keeps its packages' shared libraries here
            for file in walk(f"{prefix}/lib", lambda folder: False):
                found.add_installed(file)
        if not any(Path(location).exists() for location in code.packages):
            found.incomplete = f"{python} cannot locate {package}"
        for location in code.packages:
            found.add_file(location)
            installed = Path(location).parent.name in _INSTALLED
            for file in walk(location, lambda folder: True):
                (found.add_installed if installed and not file.endswith(".py") else found.add_file)(file)
        for root in code.roots:
            found.add_file(root)  # it may be a zip file
            if code.is_installed(root):
                _add_installed(found, root, set(code.packages))
            else:
                for file in _checkout_files(root, code.packages):
                    found.add_file(file)
    except (OSError, CouldNotTest, ValueError):
        found.incomplete = f"the packages of {python} could not be listed"
    return found


def editable_files(code: Code, skipped: Collection[str] = ()) -> Iterator[str]:
    """Yield the files of the packages and checkouts, and one for each installed distribution, to show an install.

    `skipped` holds the locations of packages to leave out.
    """
    for location in (location for location in code.packages if location not in skipped):
        yield from [location] if Path(location).is_file() else walk(location, lambda folder: True)
    for root in code.roots:
        if code.is_installed(root):
            yield from (f"{folder}/RECORD" for folder in Path(root).glob("*.dist-info"))
        else:
            yield from _checkout_files(root, {*code.packages, *skipped})


def _add_installed(found: Fingerprint, root: str, done: set[str]) -> None:
    for path in walk(root, lambda folder: folder not in done and not folder.endswith(_INSTALLED)):
        # RECORD's hashes distinguish two builds even if an image gives every file the same timestamps.
        (found.add_file if path.endswith(".dist-info/RECORD") else found.add_installed)(path)


def _checkout_files(root: str, done: Collection[str]) -> list[str]:
    """Return every file of the checkout's packages, but only code files elsewhere, where reports may appear."""
    found: list[str] = []

    def in_project(folder: str) -> bool:
        return not Path(folder).name.startswith(".") and not Path(folder, "pyvenv.cfg").exists()

    def enter(folder: str) -> bool:
        if folder in done or not in_project(folder):
            return False
        if not (Path(folder).name.isidentifier() or folder.endswith(_METADATA_FOLDERS)):
            # Not importable, but a linked extension or a build hook may load from here, as in build/lib.linux-x86_64.
            found.extend(filter(_LIBRARY.fullmatch, walk(folder, in_project)))
            return False
        is_package = folder.endswith(_METADATA_FOLDERS) or Path(folder, "__init__.py").exists()
        if is_package:
            found.extend(walk(folder, lambda subfolder: True))
        return not is_package

    code = [*filter(_CODE.fullmatch, walk(root, enter))]
    return [*found, *code]
