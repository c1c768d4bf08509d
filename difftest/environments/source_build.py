"""Identify an engine that runs from a checkout, was built from source, or was edited after it was installed."""

import base64
import csv
import hashlib
import json
import os
import subprocess
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cache
from pathlib import Path
from urllib.parse import unquote, urlsplit

from difftest.findings import SourceBuild

_MAX_EDITED = 10
_QUERY_SCRIPT = """
import sys
sys.path = [entry for entry in sys.path if entry]
from importlib import util
print("\\n" + util.find_spec(sys.argv[1]).submodule_search_locations[0])
"""


def source_build(python: Path, distribution: str, env: Mapping[str, str]) -> SourceBuild | None:
    """Describe the code that `python` imports for the engine. Return None for an unedited release."""
    name = distribution.replace("-", "_").replace(".", "_")
    package = _package_folder(python, name, {**os.environ, **env}.get("PYTHONPATH", ""))
    if package is None:
        return None
    # The metadata of an editable install is elsewhere, or lists none of the package's files.
    for record in package.parent.glob(f"{name}*.dist-info/RECORD"):
        if hashes := _recorded_hashes(record, record.stat().st_mtime_ns, name):
            return _installed(package, record, hashes)
    return _checkout(package)


@cache
def _package_folder(python: Path, name: str, pythonpath: str) -> Path | None:
    output = _output([str(python), "-c", _QUERY_SCRIPT, name], {**os.environ, "PYTHONPATH": pythonpath})
    return Path(output.splitlines()[-1]).absolute() if output else None


def _checkout(package: Path) -> SourceBuild:
    def git(*arguments: str) -> str | None:
        # In a git hook, GIT_DIR and the like name another repository.
        env = {name: value for name, value in os.environ.items() if not name.startswith("GIT_")}
        return _output(["git", "--no-optional-locks", "-C", str(package), *arguments], env)

    # A copy of the package may lie, untracked, inside an unrelated repository.
    found = git("ls-files", "__init__.py") and git("rev-parse", "--show-toplevel", "HEAD")
    if not found:
        return SourceBuild(path=str(package))
    root, commit = found.rstrip("\n").rsplit("\n", 1)
    # A new file counts only inside the package, since reports and cases are often kept in the checkout.
    lists = [
        git("status", "--porcelain", "-z", "--no-renames", *scope) for scope in (["-uno"], ["-uall", "--", "*.py"])
    ]
    if None in lists:
        return SourceBuild(path=root, commit=commit)
    edited = sorted({entry[3:] for listed in lists for entry in (listed or "").split("\0") if entry})
    return SourceBuild(path=root, commit=commit, dirty=bool(edited), edited=edited[:_MAX_EDITED])


def _installed(package: Path, record: Path, hashes: Mapping[str, tuple[str, str]]) -> SourceBuild | None:
    edited = sorted(_edited_files(record, hashes))[:_MAX_EDITED]
    with suppress(OSError, ValueError, KeyError):
        origin = json.loads(record.with_name("direct_url.json").read_bytes())
        url = urlsplit(origin["url"])
        path = unquote(url.path) if url.scheme == "file" else f"{url.scheme}://{url.hostname}{url.path}"
        if "vcs_info" in origin:
            return SourceBuild(path=path, commit=origin["vcs_info"]["commit_id"], dirty=bool(edited), edited=edited)
        if "dir_info" in origin:  # the folder may have changed since, so its present commit says nothing
            return SourceBuild(path=path, dirty=bool(edited) or None, edited=edited)
    return SourceBuild(path=str(package), dirty=True, edited=edited) if edited else None


@cache
def _recorded_hashes(record: Path, modified: int, package: str) -> dict[str, tuple[str, str]]:
    """Return the hash and size that the installer recorded for each Python file. `modified` keys the cache."""
    rows = csv.reader(record.read_text(encoding="utf-8", errors="replace").splitlines())
    own = (row for row in rows if len(row) == 3 and row[0].startswith(f"{package}/") and row[0].endswith(".py"))
    return {file: (digest, size) for file, digest, size in own if digest.startswith("sha256=")}


def _edited_files(record: Path, hashes: Mapping[str, tuple[str, str]]) -> Iterator[str]:
    """Yield the files that are not as installed. Only those written after RECORD are hashed: there are thousands."""
    root, installed = record.parent.parent, record.stat().st_mtime_ns
    for file, (digest, size) in hashes.items():
        try:
            status = os.stat(path := f"{root}/{file}")  # noqa: PTH116 (Path is several times slower)
            newer = status.st_mtime_ns >= installed
            if str(status.st_size) != size or (newer and _digest(path, status.st_ctime_ns) != digest):
                yield file
        except OSError:
            yield file


@cache
def _digest(path: str, changed: int) -> str:
    """Return the file's hash as RECORD spells it. `changed` keys the cache."""
    return "sha256=" + base64.urlsafe_b64encode(hashlib.sha256(Path(path).read_bytes()).digest()).decode().rstrip("=")


def _output(command: list[str], env: Mapping[str, str]) -> str | None:
    """Return the command's output, or None if it is missing or fails."""
    try:
        done = subprocess.run(command, env=env, stdin=subprocess.DEVNULL, capture_output=True, timeout=120, check=True)
    except (OSError, subprocess.SubprocessError):
        return None
    return os.fsdecode(done.stdout)
