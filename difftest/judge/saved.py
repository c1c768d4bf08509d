"""Save and load evidence, so that it can be judged on another machine with no checkpoint, engine or torch.

capture.json         the cases, and the name and checksum of each trace; written last
traces/N.json        one engine on one case and dtype

Each file is ``{"format", "capture", "sha256", "content"}``. ``capture`` is a random id, new for each capture.
Under --shard, capture.json also has ``shard``.
"""

from __future__ import annotations

import copy
import hashlib
import json
import re
import uuid
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, TypeVar

from difftest.case import Case, Expectation, Tolerance
from difftest.errors import BadUsage, CouldNotTest
from difftest.findings import CaseResult, EngineResult, Verdict
from difftest.judge import Evidence, conclude, cross_engine
from difftest.trace import format1, records

FORMAT = 1
INDEX, TRACES = "capture.json", "traces"

_TRACE_NAME = re.compile(r"\d+\.json")
T = TypeVar("T")


@dataclass(kw_only=True)
class Trace:
    """The saved evidence of one engine on one case and dtype."""

    engine: EngineResult
    """The engine's result before it was judged."""
    evidence: Evidence
    expect: list[Expectation] = field(default_factory=list)


@dataclass(kw_only=True)
class SavedCase:
    result: CaseResult
    """The result before judging. An engine that has no trace gives the reason."""
    arguments: list[str] = field(default_factory=list)
    """The arguments of `difftest run` that repeat the case on the machine that captured it."""
    traces: dict[str, Trace] = field(default_factory=dict)
    """The traces, by setup name."""


@dataclass(kw_only=True)
class _Listed:
    """One case's entry in capture.json."""

    result: CaseResult
    arguments: list[str]
    files: dict[str, list[str]]
    """Setup name -> the file name and checksum of its trace."""


class Saver:
    """A writer of capture folders. Pass `see` as `Runner.on_evidence`, and call `add` with each case's result."""

    def __init__(self, folder: Path, redact: Callable[[Any], Any]) -> None:
        self._folder, self._redact, self._capture = folder, redact, uuid.uuid4().hex
        self._cases: dict[int, _Listed] = {}
        self._pending: dict[str, tuple[EngineResult, list[str]]] = {}
        self._count = 0
        for earlier in (folder / INDEX, *_trace_files(folder)):
            earlier.unlink(missing_ok=True)

    def see(self, case: Case, result: CaseResult, engine: EngineResult, evidence: Evidence) -> None:
        """Write one engine's trace."""
        self._count += 1
        name = f"{self._count}.json"
        trace = self._redact(_plain(Trace(engine=self._portable(engine), evidence=evidence, expect=list(case.expect))))
        self._pending[engine.name] = copy.deepcopy(engine), [name, self._write(self._folder / TRACES / name, trace)]

    def add(self, result: CaseResult, arguments: Sequence[str], position: int | None = None) -> list[str]:
        """Record a case, and return the names of its setups that have a trace.

        Cases are listed by `position`, or else in the order in which they were added.
        """
        # An error may come from outside the judge, as under --require-gpu. Judging again must not clear it.
        judged = {engine.name for engine in result.engines if engine.verdict is not Verdict.ERROR}
        engines = [
            self._portable(self._pending[e.name][0] if e.name in judged & self._pending.keys() else e)
            for e in result.engines
        ]
        files = {name: file for name, (_, file) in self._pending.items()}
        listed = _Listed(result=replace(result, engines=engines), arguments=list(arguments), files=files)
        self._cases[len(self._cases) if position is None else position] = listed
        self._pending = {}
        return list(files)

    def finish(self, shard: dict[str, Any] | None = None) -> None:
        """Write capture.json, which marks the capture as complete."""
        cases = [_plain(self._cases[position]) for position in sorted(self._cases)]
        self._write(self._folder / INDEX, self._redact(cases), shard)

    def _portable(self, engine: EngineResult) -> EngineResult:
        """Make the log's path relative to the capture folder, if the log is inside it."""
        log, root = Path(engine.log or ""), self._folder.absolute()
        return replace(engine, log=str(log.relative_to(root))) if log.is_relative_to(root) else engine

    def _write(self, path: Path, content: Any, shard: dict[str, Any] | None = None) -> str:
        checksum = _checksum(content)
        file = {"format": FORMAT, "capture": self._capture, "sha256": checksum, "content": content}
        text = json.dumps(file | ({"shard": shard} if shard else {}))
        try:
            with records.atomically(path) as partial:
                partial.write_text(text, encoding="ascii")
        except OSError as error:
            raise CouldNotTest(f"{path}: cannot be written: {error.strerror}.") from None
        return checksum


def is_capture(folder: Path) -> bool:
    return (folder / INDEX).is_file()


def load(folder: Path) -> list[SavedCase]:
    """Read a capture folder. Raise an error that names the file, unless it holds exactly one complete capture."""
    if not is_capture(folder):
        if _trace_files(folder):
            raise CouldNotTest(f"{folder / INDEX} is missing, so the capture or its copy did not finish.")
        raise BadUsage(f"{folder} has no {INDEX}. Give the folder that difftest capture wrote.")
    capture, _, content = _read(folder / INDEX)
    listed = _build(folder / INDEX, lambda: [records.build(_Listed, case) for case in content])
    named = {file[0] for case in listed for file in case.files.values()}
    for stray in (path for path in _trace_files(folder) if path.name not in named):
        raise CouldNotTest(f"{stray} does not belong to the capture of {folder / INDEX}. Give each its own folder.")
    return [
        SavedCase(
            result=case.result,
            arguments=case.arguments,
            traces={name: _trace(folder, capture, *file) for name, file in case.files.items()},
        )
        for case in listed
    ]


def shard_of(folder: Path, kind: type[T]) -> T | None:
    """Return the shard record of a capture that `load` has accepted, or None if it is not a shard."""
    shard = json.loads((folder / INDEX).read_bytes()).get("shard")
    return None if shard is None else _build(folder / INDEX, lambda: kind(**shard))


def judge(saved: SavedCase, folder: Path) -> CaseResult:
    """Judge the traces of a saved case, and return its result."""
    engines = copy.deepcopy(saved.result.engines)
    for engine in engines:
        if (trace := saved.traces.get(engine.name)) and engine.reason is None:
            conclude(trace.evidence, engine, trace.expect)
        engine.log = engine.log and str(folder / engine.log)
    cross_engine.add_notes(engines)
    return replace(saved.result, engines=engines)


def _trace(folder: Path, capture: str, name: str, checksum: str) -> Trace:
    path = folder / TRACES / Path(name).name
    its_capture, its_checksum, content = _read(path)
    if its_capture != capture:
        raise CouldNotTest(f"{path} is from another capture than {folder / INDEX}. Copy the whole folder again.")
    if its_checksum != checksum:
        raise CouldNotTest(f"{path} is not the trace that {folder / INDEX} lists. Copy the whole folder again.")

    def build() -> Trace:
        for holder in (content["evidence"], content["evidence"]["served"]):
            if holder and holder["crash"]:
                holder["crash"] = format1.crash(holder["crash"]) | holder["crash"]
        trace = records.build(Trace, content)
        trace.expect = [Expectation.model_validate(entry) for entry in trace.expect]
        if trace.evidence.tolerance is not None:
            trace.evidence.tolerance = Tolerance.model_validate(trace.evidence.tolerance)
        return trace

    return _build(path, build)


def _read(path: Path) -> tuple[str, str, Any]:
    try:
        file = json.loads(path.read_bytes())
        if file["format"] > FORMAT:
            raise CouldNotTest(f"{path} has format {file['format']}, and this difftest reads {FORMAT}. Upgrade it.")
        if file["sha256"] != _checksum(file["content"]):
            raise CouldNotTest(f"{path} is damaged: it does not match its checksum. Copy it again.")
        return file["capture"], file["sha256"], file["content"]
    except OSError as error:
        raise CouldNotTest(f"{path}: cannot be read: {error.strerror}. Copy the whole folder again.") from None
    except (ValueError, TypeError, KeyError, RecursionError):
        raise CouldNotTest(f"{path} is truncated or damaged. Copy it again.") from None


def _build(path: Path, build: Callable[[], T]) -> T:
    try:
        return build()
    except (ValueError, TypeError, KeyError, AttributeError):
        raise CouldNotTest(f"{path} is not laid out as this difftest expects. Use the one that wrote it.") from None


def _trace_files(folder: Path) -> list[Path]:
    return sorted(path for path in (folder / TRACES).glob("*.json") if _TRACE_NAME.fullmatch(path.name))


def _plain(record: Any) -> Any:
    return json.loads(json.dumps(record, default=records.plain))


def _checksum(content: Any) -> str:
    return hashlib.sha256(json.dumps(content).encode()).hexdigest()
