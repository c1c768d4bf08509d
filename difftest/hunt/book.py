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
from difftest.hunt.ledger import Architecture, Bug, Ledger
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
        self._at_start = self.ledger.model_copy(deep=True)
        self._touched: set[str] = set()
        """The ids that this process wrote. Another hunt on the same file reports its own."""

    @property
    def new(self) -> list[str]:
        """The ids that this hunt added, or found again after a fix."""
        return [bug.id for bug in self._own() if not bug.fixed_in and not self._was_open(bug)]

    @property
    def fixed(self) -> list[str]:
        return [bug.id for bug in self._own() if bug.fixed_in and self._was_open(bug)]

    @property
    def lost(self) -> list[Architecture]:
        """The rows that had a verdict, and no longer have one."""
        rows = ((row, self._at_start.row(row.type, row.engine)) for row in self.ledger.architectures)
        return [row for row, old in rows if old and old.is_judged and not row.is_judged]

    def _own(self) -> list[Bug]:
        return [bug for bug in self.ledger.findings if bug.id in self._touched]

    def _was_open(self, bug: Bug) -> bool:
        return (old := self._at_start.bug(bug.id)) is not None and not old.fixed_in

    @contextmanager
    def changing(self) -> Iterator[Ledger]:
        name = hashlib.sha256(bytes(self.path.resolve())).hexdigest()[:16]
        with filelock.FileLock(Path(tempfile.gettempdir(), f"difftest.{name}.lock")):
            self.ledger = ledger.read(self.path)
            yield self.ledger
            write_text(self.path.resolve(), self.ledger.text())

    def add(self, outcome: Outcome, versions: dict[str, str]) -> None:
        self._touched |= {*outcome.rechecked, *(hit.bug.id for hit in outcome.hits)}
        with self.changing() as current:
            for row in outcome.rows:
                current.put(row)
            for bug in (bug for bug in current.findings if bug.id in outcome.rechecked):
                if outcome.rechecked[bug.id]:
                    bug.last_seen = versions[bug.engine]
                else:
                    bug.fixed_in = versions[bug.engine]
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
        """Take in what another ledger, such as a shard's, has changed, with its cases and reports."""
        other = ledger.read(path) if is_file(path) else Ledger()
        if not (other.architectures or other.findings):
            raise BadUsage(f"--merge: {shown(path)} is missing or empty. Name a ledger that a hunt has written.")
        with self.changing() as current:
            current.reference = other.reference or current.reference
            # A shard starts from a copy of this ledger, so a record that it left as it was must not undo another's.
            for row in (row for row in other.architectures if row != self._at_start.row(row.type, row.engine)):
                if (old := current.row(row.type, row.engine)) is None or _replaces(row, old):
                    current.put(row)
            for bug in (bug for bug in other.findings if bug != self._at_start.bug(bug.id)):
                self._merge_bug(bug, path.parent)

    def _merge_bug(self, bug: Bug, folder: Path) -> None:
        self._touched.add(bug.id)
        if (old := self.ledger.bug(bug.id)) is not None:
            old.types, start = _united(old.types, bug.types), self._at_start.bug(bug.id)
            is_news = start is None or (bug.last_seen, bug.fixed_in) != (start.last_seen, start.fixed_in)
            # If one shard still sees it on this release, another's fix does not count.
            is_refuted = old.last_seen == bug.fixed_in
            if is_news and not is_refuted and bug.checked_on >= old.checked_on:
                old.last_seen, old.fixed_in = bug.last_seen, bug.fixed_in
            return
        self.ledger.findings.append(bug)
        for name in filter(None, (bug.case, bug.report, f"{CASES}/{IMAGE_FILE}")):
            is_beside = not Path(name).is_absolute() and ".." not in Path(name).parts
            if is_beside and is_file(folder / name) and not (copy := self.path.parent / name).exists():
                copy.parent.mkdir(parents=True, exist_ok=True)
                shutil.copy(folder / name, copy)


def _replaces(row: Architecture, old: Architecture) -> bool:
    if row.version == old.version:
        return (row.stage, row.variations) > (old.stage, old.variations)
    return ledger.release(row.version) >= ledger.release(old.version)


def _united(first: list[str], others: list[str]) -> list[str]:
    """Return the types of both. The first stays in its place, since the case is for it."""
    return [first[0], *sorted({*first, *others} - {first[0]})]
