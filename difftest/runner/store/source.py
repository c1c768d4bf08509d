"""Fingerprint all the code that an interpreter could import, without importing any of it."""

from __future__ import annotations

import json
import os
import re
import subprocess
from collections.abc import Mapping
from pathlib import Path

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


def fingerprint(python: Path, env: Mapping[str, str], package: str) -> Fingerprint:
    """Fingerprint checkouts and the Python files of `package` by content, and other installed files by stamp."""
    found = Fingerprint()
    try:
        answer = subprocess.run(
            [python, "-c", _QUERY_SCRIPT, package],
            env={**os.environ, **env, "PYTHONSAFEPATH": "1"},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=120,
            check=True,
        )
        version, standard, path, prefixes, projects, packages = json.loads(answer.stdout.splitlines()[-1])
        found.add(str(python), version, path)
        found.add_installed(str(python))
        for prefix in prefixes:  # conda keeps its packages' shared libraries here
            for file in walk(f"{prefix}/lib", lambda folder: False):
                found.add_installed(file)
        if not any(Path(location).exists() for location in packages):
            found.incomplete = f"{python} cannot locate {package}"
        for location in packages:
            found.add_file(location)
            installed = Path(location).parent.name in _INSTALLED
            for file in walk(location, lambda folder: True):
                (found.add_installed if installed and not file.endswith(".py") else found.add_file)(file)
        for root in dict.fromkeys([*path, *projects]):
            found.add_file(root)  # it may be a zip file
            installed = Path(root).name in _INSTALLED or Path(root).is_relative_to(standard)
            (_add_installed if installed else _add_checkout)(found, root, set(packages))
    except (OSError, subprocess.SubprocessError, ValueError, IndexError):
        found.incomplete = f"the packages of {python} could not be listed"
    return found


def _add_installed(found: Fingerprint, root: str, done: set[str]) -> None:
    for path in walk(root, lambda folder: folder not in done and not folder.endswith(_INSTALLED)):
        # RECORD's hashes distinguish two builds even if an image gives every file the same timestamps.
        (found.add_file if path.endswith(".dist-info/RECORD") else found.add_installed)(path)


def _add_checkout(found: Fingerprint, root: str, done: set[str]) -> None:
    """Add every file of the checkout's packages, but only code files elsewhere, where reports and logs may appear."""

    def in_project(folder: str) -> bool:
        return not Path(folder).name.startswith(".") and not Path(folder, "pyvenv.cfg").exists()

    def enter(folder: str) -> bool:
        if folder in done or not in_project(folder):
            return False
        if not (Path(folder).name.isidentifier() or folder.endswith(_METADATA_FOLDERS)):
            # Not importable, but a linked extension or a build hook may load from here, as in build/lib.linux-x86_64.
            for path in filter(_LIBRARY.fullmatch, walk(folder, in_project)):
                found.add_file(path)
            return False
        is_package = folder.endswith(_METADATA_FOLDERS) or Path(folder, "__init__.py").exists()
        if is_package:
            found.add_folder(folder)
        return not is_package

    for path in filter(_CODE.fullmatch, walk(root, enter)):
        found.add_file(path)
