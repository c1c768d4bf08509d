"""Set up a repository for `difftest init`: a first case, its schema, pytest settings and .gitignore."""

import json
import os
import re
import tomllib
from collections.abc import Iterator
from pathlib import Path

from difftest.case.discovery import case_files
from difftest.case.schema import schema
from difftest.errors import BadUsage, CouldNotTest

_RUN_FOLDER = re.compile(r"\d{4}-\d\d-\d\dT\d\d-\d\d-\d\d(-\d+)?")
_SCHEMA = "difftest.schema.json"
_CASE = f"""\
# yaml-language-server: $schema={_SCHEMA}
model: HuggingFaceTB/SmolLM2-135M-Instruct  # a hub id, or a folder relative to this file
layers: 4                                   # only the first layers, to be quick; remove it to load all layers
engines: [vllm, sglang]                     # named, so that a missing one is an error
"""
_SECTIONS = {
    "pytest.toml": "pytest",
    ".pytest.toml": "pytest",
    "pytest.ini": "pytest",
    ".pytest.ini": "pytest",
    "pyproject.toml": r"tool\.pytest(\.ini_options)?",
    "tox.ini": "pytest",
    "setup.cfg": "tool:pytest",
}
"""The pattern of the pytest section in each settings file, in pytest's search order."""


def start(root: Path) -> Iterator[str]:
    """Write the files under `root`, and yield a line about each. A second run changes only the schema."""
    cases = root / "cases"
    try:
        cases.mkdir(parents=True, exist_ok=True)
        first = cases / "smollm2.yaml"
        if case_files(cases) or os.path.lexists(first):
            yield f"Kept the cases in {cases}."
        else:
            first.write_text(_CASE, encoding="utf-8")
            yield f"Wrote {first}."
        (cases / _SCHEMA).write_text(json.dumps(schema(), indent=2) + "\n", encoding="utf-8")
        yield f"Wrote {cases / _SCHEMA}, for completion in editors."
        yield _configure_pytest(root)
        yield from _ignore_reports(root / ".gitignore")
    except (FileExistsError, NotADirectoryError):
        raise BadUsage(f"{cases}: a file is in the way of this folder.") from None
    except OSError as error:
        raise CouldNotTest(f"{error.filename}: {error.strerror}.") from None
    yield "Next:  difftest engines install vllm sglang && pytest cases/"


def _configure_pytest(root: Path) -> str:
    """Add `difftest_cases` to the file that pytest reads its settings from, and return a line about it."""
    texts = {name: _read(root / name) for name in _SECTIONS if (root / name).is_file()}
    for name, text in texts.items():
        header = re.search(rf"^[ \t]*\[{_SECTIONS[name]}\][^\r\n]*", text, re.MULTILINE)
        if header and re.search(r"^\s*difftest_cases\s*[=:]", text, re.MULTILINE):
            return f"Kept the pytest settings in {root / name}."
        if header:
            return _insert(root / name, text, header.end(), "")
        if name.lstrip(".").startswith("pytest."):
            return _insert(root / name, text, len(text), "[pytest]")
    if "pyproject.toml" in texts:
        text = texts["pyproject.toml"]
        return _insert(root / "pyproject.toml", text, len(text), "[tool.pytest.ini_options]")
    return _insert(root / "pytest.ini", "", 0, "[pytest]")


def _insert(path: Path, text: str, at: int, header: str) -> str:
    """Insert the setting into `text` at offset `at`, after `header` if there is one, and write the file."""
    setting = 'difftest_cases = ["cases"]' if path.suffix == ".toml" else "difftest_cases = cases"
    added = f"\n{header}\n{setting}\n" if header else f"\n{setting}"
    added = added.replace("\n", "\r\n") if "\r\n" in text else added
    edited = text[:at] + (added if text else added.lstrip()) + text[at:]
    if path.suffix == ".toml":
        try:
            tomllib.loads(edited)
        except tomllib.TOMLDecodeError:
            return f"Left {path} alone, since it cannot be edited safely. pytest finds cases/ without it."
    path.write_bytes(edited.encode(errors="surrogateescape"))
    return f"Added difftest_cases to {path}."


def _ignore_reports(path: Path) -> Iterator[str]:
    text = _read(path) if path.exists() else ""
    # Anything in reports/ other than difftest's run folders belongs to the user, and may be tracked by git.
    folder = path.parent / "reports"
    if folder.exists() and not (folder.is_dir() and all(_RUN_FOLDER.fullmatch(run.name) for run in folder.iterdir())):
        return
    if not re.search(r"^/?reports\b", text, re.MULTILINE):
        text += "\n" if text and not text.endswith("\n") else ""
        path.write_bytes(f"{text}/reports/\n".encode(errors="surrogateescape"))
        yield f"Added /reports/ to {path}."


def _read(path: Path) -> str:
    return path.read_bytes().decode(errors="surrogateescape")
