"""The baseline file: sorted JSON with one fact per line, so that its diffs are easy to review."""

import json
import os
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict, ValidationError

from difftest.case.text_file import read_text
from difftest.errors import BadUsage, CouldNotTest
from difftest.findings import CRASH_CODES, Phase, Stage, Verdict
from difftest.trace.effort import Effort
from difftest.trace.records import atomically

FORMAT = 2
"""Format 1 is read too. Its entries have no `effort`, `model`, `config` or `errors`, and its crashes no `signature`."""
_MAX_MIB = 64
_ENTRY_FIELD_DEPTH = 4
_SHORT = 60


class _Record(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)


class _Place(_Record):
    stage: Stage
    location: str | None = None
    code: str

    def __str__(self) -> str:
        return f"{self.location} ({self.stage}, {self.code})" if self.location else f"{self.stage} ({self.code})"


class Cause(_Place):
    """A crash, or a finding of severity `error` that is not a consequence of another."""

    layer: int | None = None
    phase: Phase | None = None
    position: int | None = None
    signature: str | None = None
    effort: str | None = None
    """The least effort that shows it. None if ``quick`` does."""

    @property
    def identity(self) -> tuple[Stage, str | None, str]:
        return self.stage, self.location, self.code

    @property
    def is_crash(self) -> bool:
        return self.code.partition(" ")[0] in CRASH_CODES


class Error(_Place):
    """The `findings.Size` of a cause or a consequence, on the inputs that `effort` adds."""

    effort: str = "quick"
    worst: float
    rms: float
    wrong: int = 0
    tokens: int = 0
    over_limit: float = 0.0

    @property
    def identity(self) -> tuple[Stage, str | None, str, str]:
        return self.stage, self.location, self.code, self.effort


class Entry(_Record):
    """The baseline's record of one engine on one case and dtype."""

    verdict: Verdict
    version: str | None = None
    reference: str | None = None
    model: str | None = None
    """The hub id, the name of the folder, or the type of a tiny model."""
    revision: str | None = None
    config: dict[str, Any] = {}
    """The values of the checkpoint's config.json, by dotted key."""
    effort: Effort | None = None
    """None if the first release made the run, or if no engine was started."""
    device: str | None = None
    implementation: str | None = None
    tolerance: dict[str, float] = {}
    causes: list[Cause] = []
    errors: list[Error] = []
    coverage: dict[str, int] = {}
    added_by: dict[str, dict[str, int]] = {}
    """Effort -> the numbers of `inputs` and `tokens` that it adds."""
    gaps: list[str] = []
    paths: list[str] = []
    """The serving paths that the engine took."""
    margin: dict[str, float] = {}
    """For each stage, the error of the worst tensor that agrees, as a share of its limit."""

    @property
    def ran(self) -> bool:
        return self.verdict not in (Verdict.SKIPPED, Verdict.ERROR)

    @property
    def crashed(self) -> bool:
        return any(cause.is_crash for cause in self.causes)


class _File(_Record):
    format: int
    cases: dict[str, dict[str, Entry]]


Baseline = dict[tuple[str, str], Entry]
"""The entries, by case id and setup name."""


def read_baseline(path: Path, *, may_be_new: bool = False) -> Baseline:
    """Read and validate a baseline. With `may_be_new`, a missing or empty file gives an empty baseline.

    An update calls this too, so that a mistyped path never overwrites some other file.
    """
    text = read_text(path, _MAX_MIB) if os.path.lexists(path) else ""
    if not text.strip():
        if may_be_new:
            return {}
        raise BadUsage(f"{path}: there is no baseline here. To record one, add --update.")
    fix = "Restore it, or delete it and record it again with --update."
    try:
        content = json.loads(text)
        version = content.get("format") if isinstance(content, dict) else None
        if isinstance(version, int) and version > FORMAT:
            raise BadUsage(f"{path} has format {version}, and this difftest reads up to {FORMAT}. Upgrade difftest.")
        cases = _File.model_validate(content).cases
    except ValidationError as error:
        first = error.errors()[0]
        place = ".".join(map(str, first["loc"])) or "top level"
        raise BadUsage(f"{path}: not a baseline: {place}: {first['msg']}. {fix}") from None
    except json.JSONDecodeError as error:
        raise BadUsage(f"{path}:{error.lineno}: not a baseline: {error.msg}. {fix}") from None
    except (ValueError, RecursionError):
        raise BadUsage(f"{path}: not a baseline. {fix}") from None
    return {(case, name): entry for case, entries in cases.items() for name, entry in entries.items()}


def can_be_recorded(baseline: Baseline) -> bool:
    """Return whether something ran and nothing has the verdict `error`.

    An entry that could not be tested would leave later runs with nothing to be compared with.
    """
    entries = baseline.values()
    return any(entry.ran for entry in entries) and all(entry.verdict is not Verdict.ERROR for entry in entries)


def write_baseline(path: Path, baseline: Baseline) -> None:
    cases: dict[str, dict[str, Any]] = {}
    for (case, name), entry in sorted(baseline.items()):
        cases.setdefault(case, {})[name] = entry.model_dump(mode="json", exclude_defaults=True)
    try:
        with atomically(path.resolve()) as partial:
            partial.write_text(_format_json({"format": FORMAT, "cases": cases}) + "\n", encoding="ascii")
    except OSError as error:
        raise CouldNotTest(f"{path}: cannot be written: {error.strerror}.") from None


def _format_json(value: Any, depth: int = 0) -> str:
    if isinstance(value, list) and len(json.dumps(value)) > _SHORT:
        brackets, items = "[]", [json.dumps(item) for item in value]
    elif isinstance(value, dict) and depth < _ENTRY_FIELD_DEPTH:
        brackets, items = "{}", [f"{json.dumps(key)}: {_format_json(item, depth + 1)}" for key, item in value.items()]
    else:
        return json.dumps(value, sort_keys=True)
    lines = ",\n".join("  " * (depth + 1) + item for item in items)
    return f"{brackets[0]}\n{lines}\n{'  ' * depth}{brackets[1]}"
