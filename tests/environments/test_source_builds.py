"""An engine that is not a release as installed is named by its path, its commit and whether it was edited."""

import base64
import hashlib
import json
import subprocess
import sys
from pathlib import Path

import pytest

from difftest.environments.source_build import source_build
from difftest.findings import SourceBuild

CODE = b"scale = 1\n"


@pytest.fixture
def package(tmp_path):
    (folder := tmp_path / "anengine").mkdir()
    for name in ("__init__.py", "model.py"):
        (folder / name).write_bytes(CODE)
    return folder


def described(package):
    return source_build(Path(sys.executable), "anengine", {"PYTHONPATH": str(package.parent)})


def git(folder, *arguments):
    identity = ["-c", "user.name=a", "-c", "user.email=a@example.org", "-c", "commit.gpgsign=false"]
    return subprocess.run(["git", *identity, *arguments], cwd=folder, capture_output=True, text=True, check=True).stdout


def commit(folder, *files):
    git(folder, "init")
    git(folder, "add", *files)
    git(folder, "commit", "-m", "A change")
    return git(folder, "rev-parse", "HEAD").strip()


def install(package):
    (metadata := package.with_name("anengine-1.0.dist-info")).mkdir()
    digest = base64.urlsafe_b64encode(hashlib.sha256(CODE).digest()).decode().rstrip("=")
    rows = [f"anengine/{file.name},sha256={digest},{len(CODE)}\n" for file in package.iterdir()]
    (metadata / "RECORD").write_text("".join(rows))
    return metadata


def test_a_checkout_is_named_by_its_commit_and_followed_as_it_changes(package, tmp_path):
    first = commit(tmp_path, ".")
    (tmp_path / "my_script.py").touch()
    assert described(package) == SourceBuild(path=str(tmp_path), commit=first, dirty=False)
    (package / "model.py").write_text("scale = 2\n")
    (package / "new.py").touch()
    edited = ["anengine/model.py", "anengine/new.py"]
    assert described(package) == SourceBuild(path=str(tmp_path), commit=first, dirty=True, edited=edited)
    second = commit(tmp_path, "anengine")
    assert described(package) == SourceBuild(path=str(tmp_path), commit=second, dirty=False)


def test_a_copy_does_not_take_the_commit_of_the_repository_around_it(package, tmp_path):
    (tmp_path / "notes.txt").touch()
    commit(tmp_path, "notes.txt")
    assert described(package) == SourceBuild(path=str(package))


def test_an_installed_release_is_named_only_once_it_is_edited(package):
    install(package)
    (package / "model.py").write_bytes(CODE)
    assert described(package) is None
    (package / "__init__.py").write_bytes(CODE.replace(b"1", b"2"))
    assert described(package) == SourceBuild(path=str(package), dirty=True, edited=["anengine/__init__.py"])


def test_a_build_from_a_repository_is_named_without_its_credentials(package):
    origin = {"url": "https://me:pw@example.org/an/engine", "vcs_info": {"vcs": "git", "commit_id": "abc123"}}
    (install(package) / "direct_url.json").write_text(json.dumps(origin))
    assert described(package) == SourceBuild(path="https://example.org/an/engine", commit="abc123", dirty=False)
