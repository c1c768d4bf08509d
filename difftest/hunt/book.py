"""The ledger on disk, with the case and the report of each finding beside it."""

from __future__ import annotations

import hashlib
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import filelock
import yaml

from difftest.case import Overrides, Tiny, load_targets
from difftest.case.text_file import is_file, shown
from difftest.errors import BadUsage, DifftestError
from difftest.hunt import ledger, upstream
from difftest.hunt.ledger import Bug, Ledger
from difftest.hunt.pair import IMAGE_FILE
from difftest.hunt.work import Hit, Outcome
from difftest.reference.test_image import draw_test_image
from difftest.report.folder import write_text

CASES, REPORTS = "cases", "findings"


class Book:
    """A ledger file. Every change reads it again under a lock, so several hunts may share one."""

    def __init__(self, path: Path) -> None:
        if path.is_dir():
            raise BadUsage(f"--ledger: {shown(path)} is a folder. Name a file, such as {shown(path / 'ledger.json')}.")
        self.path, self.ledger = path, ledger.read(path)
        self.new: list[str] = []
        """The ids that this hunt added, or found again after a fix."""
        self.fixed: list[str] = []

    @contextmanager
    def changing(self) -> Iterator[Ledger]:
        name = hashlib.sha256(bytes(self.path.resolve())).hexdigest()[:16]
        with filelock.FileLock(Path(tempfile.gettempdir(), f"difftest.{name}.lock")):
            self.ledger = ledger.read(self.path)
            yield self.ledger
            write_text(self.path.resolve(), self.ledger.text())

    def add(self, outcome: Outcome, versions: dict[str, str]) -> None:
        with self.changing() as current:
            for row in outcome.rows:
                current.put(row)
            for bug in (bug for bug in current.findings if bug.id in outcome.rechecked):
                if outcome.rechecked[bug.id]:
                    bug.last_seen = versions[bug.engine]
                else:
                    bug.fixed_in = versions[bug.engine]
                    self.fixed.append(bug.id)
            for hit in outcome.hits:
                self._add_hit(hit, versions[hit.bug.engine])

    def _add_hit(self, hit: Hit, version: str) -> None:
        found, old = hit.bug, self.ledger.bug(hit.bug.id)
        if old is None:
            self.ledger.findings.append(found)
        elif hit.case is not None and (old.fixed_in or (found.default and not old.default)):
            # The new case is the better one. What a reviewer wrote stays.
            kept = {"first_seen": old.first_seen, "cause": old.cause, **(old.model_extra or {})}
            kept |= {"at_fault": old.at_fault} if old.cause else {}
            found = found.model_copy(update=kept | {"types": _united(found.types, [] if old.fixed_in else old.types)})
            self.ledger.findings[self.ledger.findings.index(old)] = found
        else:
            old.types, old.last_seen = _united(old.types, found.types), version
            return
        if found.id in self.fixed:
            self.fixed.remove(found.id)  # another type still shows it
        elif old is None or old.fixed_in:
            self.new.append(found.id)
        if hit.case is not None:
            self._write_files(found, hit)

    def _write_files(self, bug: Bug, hit: Hit) -> None:
        folder = self.path.parent
        bug.case, bug.report = f"{CASES}/{bug.id}.yaml", f"{REPORTS}/{bug.id}.md"
        text = yaml.safe_dump(hit.case, sort_keys=False, default_flow_style=None, width=116)
        write_text(folder / bug.case, text)
        if IMAGE_FILE in text and not (folder / CASES / IMAGE_FILE).exists():
            draw_test_image(folder / CASES / IMAGE_FILE)
        write_text(folder / bug.report, upstream.report(bug, text, hit.rows, self.ledger.reference or "transformers"))

    def case_of(self, bug: Bug) -> dict[str, Any]:
        """Return the config, arguments and dtype that show a finding: from its case, or else from its record."""
        found = {"config": bug.config, "args": bug.args, "dtype": "float32"}
        if not (bug.case and is_file(path := self.path.parent / bug.case)):
            return found
        try:
            (case,) = load_targets([str(path)], Overrides())
        except (DifftestError, ValueError):
            return found
        if not isinstance(case.model, Tiny):
            return found
        return {"config": case.model.config, "args": case.candidates[0].args, "dtype": case.dtypes[0] or "float32"}

    def merge(self, path: Path) -> None:
        """Take in another ledger, such as a shard's, with its cases and reports."""
        if not is_file(path):
            raise BadUsage(f"--merge: {shown(path)} is not a file.")
        other = ledger.read(path)
        with self.changing() as current:
            current.reference = other.reference or current.reference
            for row in other.architectures:
                old = current.row(row.type, row.engine)
                if old is None or row.progress > old.progress:
                    current.put(row)
            for bug in other.findings:
                self._merge_bug(bug, path.parent)

    def _merge_bug(self, bug: Bug, folder: Path) -> None:
        if (old := self.ledger.bug(bug.id)) is not None:
            old.types = _united(old.types, bug.types)
            if bug.checked_on > old.checked_on:
                self.fixed += [bug.id] * bool(bug.fixed_in and not old.fixed_in)
                self.new += [bug.id] * bool(old.fixed_in and not bug.fixed_in)
                old.last_seen, old.fixed_in = bug.last_seen, bug.fixed_in
            return
        self.ledger.findings.append(bug)
        self.new.append(bug.id)
        for name in (f"{CASES}/{Path(bug.id).name}.yaml", f"{REPORTS}/{Path(bug.id).name}.md", f"{CASES}/{IMAGE_FILE}"):
            if is_file(folder / name) and not (copy := self.path.parent / name).exists():
                copy.parent.mkdir(parents=True, exist_ok=True)
                shutil.copy(folder / name, copy)


def _united(first: list[str], others: list[str]) -> list[str]:
    """Return the types of both. The first stays in its place, since the case is for it."""
    return [first[0], *sorted({*first, *others} - {first[0]})]
