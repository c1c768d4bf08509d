"""Parse an entry of a setup's `packages`: a pip requirement, which may point at a local file or folder."""

import hashlib
import os
import re
import subprocess
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import unquote, urlsplit

from difftest.errors import CouldNotTest

_PARTS = re.compile(
    r"(?P<name>[\w.-]+(?:\[[^\]]*\])?\s*@\s*)?(?P<place>.*?)(?P<extras>\[[\w\s,.-]*\])?(?P<marker>\s*;.*)?"
)
_ARCHIVES = (".whl", ".tar.gz", ".tgz", ".tar.bz2", ".zip")
# Building a folder writes into it. If that counted as a change, every install would trigger another.
_BUILD_OUTPUT = re.compile(r"(^|/)(\.[^/]+|__pycache__|[^/]+\.egg-info)/|^(build|dist)/")


@dataclass(frozen=True)
class Package:
    requirement: str  # a local path is written as an absolute file URL
    content: str | None = None  # the digest of a local file or folder

    def __str__(self) -> str:
        return without_credentials(unquote(self.requirement.replace("file://", "")))


def without_credentials(text: str) -> str:
    return re.sub(r"(?<=://)[^/\s]+@", "****@", text)


def read_package(text: str) -> Package:
    text = text.strip()
    parts = _PARTS.fullmatch(text)
    if not parts or not text.isprintable() or not text or text.startswith(("-", "#")):
        raise CouldNotTest(f'"packages": {text!r} is not a requirement. Give a name, a path or a URL, with no options.')
    path = _local_path(parts["place"])
    if path is None:
        return Package(text)
    try:
        content = _folder_digest(path) if path.is_dir() else _file_digest(path)
    except OSError as error:
        raise CouldNotTest(f'"packages": cannot read {error.filename}: {error.strerror}. Correct the path.') from error
    marker = f" {parts['marker'].strip()}" if parts["marker"] else ""
    return Package(f"{parts['name'] or ''}{path.as_uri()}{parts['extras'] or ''}{marker}", content)


def _local_path(place: str) -> Path | None:
    if place.startswith("file:"):
        return Path(unquote(urlsplit(place).path)).resolve()
    if "://" not in place and ("/" in place or place.startswith(".") or place.endswith(_ARCHIVES)):
        # Not resolved, since a wheel's name and tags are read from the link's name.
        return Path(os.path.abspath(os.path.expanduser(place)))  # noqa: PTH100, PTH111
    return None


def _file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _folder_digest(folder: Path) -> str:
    digest = hashlib.sha256()
    for name in sorted(_files_in_git(folder) or (path.relative_to(folder).as_posix() for path in folder.rglob("*"))):
        if not _BUILD_OUTPUT.search(name) and (folder / name).is_file():
            digest.update(os.fsencode(f"{name}\0{_file_digest(folder / name)}\0"))
    return digest.hexdigest()


def _files_in_git(folder: Path) -> list[str]:
    """List the files that git does not ignore. Ignore rules identify generated files better than a fixed pattern."""
    command = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"]
    try:
        listing = subprocess.run(command, cwd=folder, capture_output=True, check=True).stdout
    except (OSError, subprocess.CalledProcessError):
        return []
    return [os.fsdecode(name) for name in listing.split(b"\0") if name]
