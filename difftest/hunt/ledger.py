"""The ledger: each architecture's verdict and progress, and the findings. docs/hunt.md describes the file."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any, Literal

from packaging.version import InvalidVersion, Version
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from difftest.case.text_file import read_text, shown
from difftest.errors import BadUsage

FORMAT = 1
_MAX_MIB = 64

Result = Literal["match", "silent", "loud", "refused", "masked", "inert", "untested"]
"""What came of a variation. docs/hunt.md explains each."""


def release(version: str | None) -> Version:
    """Return a version to order by. Builds from source of one release are equal."""
    try:
        return Version((version or "0").partition("+")[0])
    except InvalidVersion:
        return Version("0")


class Record(BaseModel):
    model_config = ConfigDict(extra="allow")  # keys that a user or a later release added are kept


class Architecture(Record):
    """One pair of model type and engine."""

    type: str
    engine: str
    verdict: str
    variations: int = 0
    reason: str | None = None
    kind: str = "text"
    version: str | None = None
    """The release of the engine that all of this describes."""
    stage: int = 0
    """The number of stages that are finished."""
    dtype: str | None = None
    config: dict[str, Any] = Field(default_factory=dict)
    args: dict[str, Any] = Field(default_factory=dict)
    """`config` and `args` hold what the pair needs to start or to match. Every variation is applied on top of them."""
    known: list[str] = Field(default_factory=list)
    """The faults of the default config, which no variation reports again: a cause, or else a code and a place."""
    unread: list[str] = Field(default_factory=list)
    tried: dict[Result, list[str]] = Field(default_factory=dict)
    refusals: dict[str, str] = Field(default_factory=dict)
    """What the engine said when it first refused each cause."""

    @property
    def is_judged(self) -> bool:
        return self.verdict in ("match", "diverged")

    def result_of(self, variation: str) -> Result | None:
        return next((result for result, names in self.tried.items() if variation in names), None)

    def record(self, variation: str, result: Result) -> None:
        self.tried.setdefault(result, []).append(variation)
        self.variations += result != "inert"


class Bug(Record):
    """One finding of the ledger. The first of `types` is the one that `config` and `case` are for."""

    id: str
    engine: str
    types: list[str] = Field(min_length=1)
    config: dict[str, Any] = Field(default_factory=dict)
    args: dict[str, Any] = Field(default_factory=dict)
    silent: bool
    confirmed: bool
    at_fault: str
    location: str | None = None
    source: str | None = None
    first_seen: str
    last_seen: str
    fixed_in: str | None = None
    case: str | None = None
    report: str | None = None
    trigger: str | None = None
    default: bool = False
    """Whether the type's default config shows it."""
    gap: float | None = None
    """The difference in log-probabilities without hooks."""
    message: str = ""
    cause: str | None = None
    """An explanation from reading the engine's source. A hunt keeps it, and never writes it."""

    @property
    def checked_on(self) -> Version:
        return release(self.fixed_in or self.last_seen)

    @property
    def rank(self) -> tuple[Any, ...]:
        """Open bugs of the engine come first: silent before loud, and default configs before unusual ones."""
        unusual = 0 if self.default else 1 + len(self.config) + len(self.args)
        return bool(self.fixed_in), self.at_fault != "engine", not self.silent, unusual, self.engine, self.id


class Ledger(Record):
    format: int = FORMAT
    reference: str | None = None
    architectures: list[Architecture] = Field(default_factory=list)
    findings: list[Bug] = Field(default_factory=list)

    def row(self, model_type: str, engine: str) -> Architecture | None:
        return next((row for row in self.architectures if (row.type, row.engine) == (model_type, engine)), None)

    def bug(self, bug_id: str) -> Bug | None:
        return next((bug for bug in self.findings if bug.id == bug_id), None)

    def put(self, row: Architecture) -> None:
        self.architectures = [old for old in self.architectures if (old.type, old.engine) != (row.type, row.engine)]
        self.architectures.append(row)

    def text(self) -> str:
        """Return the file's content: sorted, with one record on each line, so that a diff shows what changed."""
        self.architectures.sort(key=lambda row: (row.type, row.engine))
        self.findings.sort(key=lambda bug: bug.rank)

        def entry(key: str, value: Any) -> str:
            lines = ",\n".join(f"  {json.dumps(item)}" for item in value) if key in _LISTS else ""
            return f" {json.dumps(key)}: " + (f"[\n{lines}\n ]" if lines else json.dumps(value))

        return "{\n" + ",\n".join(entry(*item) for item in self.model_dump(mode="json").items()) + "\n}\n"


_LISTS = ("architectures", "findings")


def read(path: Path) -> Ledger:
    """Read a ledger. A file that does not exist, or that is empty, gives an empty one."""
    text = read_text(path, _MAX_MIB) if path.exists() else ""
    if not text.strip():
        return Ledger()
    fix = "Repair it, or name another file."
    try:
        content = json.loads(text)
    except json.JSONDecodeError as error:
        raise BadUsage(f"{shown(path)}:{error.lineno}: not valid JSON: {error.msg}. {fix}") from None
    version = content.get("format") if isinstance(content, dict) else None
    if type(version) is int and version > FORMAT:
        raise BadUsage(f"{shown(path)} has format {version}. Upgrade difftest to read it.")
    if type(version) is not int or not content.keys() & set(_LISTS):
        raise BadUsage(f'{shown(path)} is not a ledger: it needs "format" and "findings". Name another file.')
    try:
        return Ledger.model_validate(content)
    except ValidationError as error:
        first = error.errors()[0]
        raise BadUsage(f"{shown(path)}: {'.'.join(map(str, first['loc']))}: {first['msg']}. {fix}") from None
