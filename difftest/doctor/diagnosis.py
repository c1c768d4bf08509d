"""What the doctor found, as text and as JSON. Both are meant for a public bug report."""

import json
import re
import textwrap
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from difftest import __version__
from difftest.environments.checks import Check
from difftest.environments.packages import without_credentials
from difftest.report.secrets import Secrets

_HOMES = r"/(?:home|Users)/[^/\s]+"


@dataclass(frozen=True, kw_only=True)
class Margins:
    """How close a clean run came to a false alarm."""

    engine: str
    version: str | None
    device: str | None
    dtype: str
    attention_backend: str | None
    verdict: str
    stages: dict[str, dict[str, Any]]
    """Each stage's ``clean_margin``."""


@dataclass
class Diagnosis:
    checks: list[Check] = field(default_factory=list)
    margins: list[Margins] = field(default_factory=list)
    logs: str | None = None
    """The folder with the engines' logs. They are kept only after a failure."""

    @property
    def can_test(self) -> bool:
        return bool(self.margins) and all(check.status != "failed" for check in self.checks)

    def add(self, *checks: Check) -> bool:
        """Add the checks that are new, and return whether none of them failed."""
        self.checks += [check for check in checks if check not in self.checks]
        return all(check.status != "failed" for check in checks)

    def as_json(self) -> str:
        content = {"format": 1, "difftest": __version__, "can_test": self.can_test, **asdict(self)}
        # A CI runner takes "##[" anywhere in a line for a command. The escape leaves the JSON's value unchanged.
        return json.dumps(_public(content), indent=2).replace("##", r"\u0023\u0023")

    def as_text(self) -> str:
        lines = [f"difftest {__version__}", ""]
        for check in self.checks:
            subject = f"{check.engine}: {check.name}" if check.engine else check.name
            rest = textwrap.indent(check.detail + (f"\nFix: {check.fix}" if check.fix else ""), " " * 32)
            lines.append(f"{check.status:<9}{subject:<22} {rest.lstrip()}")
        if self.margins:
            lines += ["", "Clean margins, as shares of the limit. Above 1 is a false alarm.", "", *self._table()]
        lines += ["", "This machine can test." if self.can_test else "This machine cannot test."]
        return str(_public("\n".join([*lines, *([f"Logs: {self.logs}"] if self.logs else [])])))

    def _table(self) -> Iterator[str]:
        yield "| Engine | Device | dtype | Attention | Verdict | Stage | RMS | Worst token | Worst point |"
        yield "|---" * 9 + "|"
        for run in self.margins:
            what = (f"{run.engine} {run.version}", run.device, run.dtype, run.attention_backend, run.verdict)
            for stage, margin in run.stages.items():
                cells = (*what, stage, margin["rms"], margin["token"], margin["worst"])
                yield f"| {' | '.join(map(str, cells))} |"


def _public(value: Any) -> Any:
    """Return `value` without secrets, and with ``~`` for a home folder, whose name is usually its user's."""
    if isinstance(value, dict):
        return {key: _public(item) for key, item in value.items()}
    if isinstance(value, list):
        return [*map(_public, value)]
    if not isinstance(value, str):
        return value
    own = sorted({str(home) for home in (Path.home(), Path.home().resolve()) if home != home.parent}, key=len)
    homes = "|".join([*map(re.escape, reversed(own)), _HOMES])
    return re.sub(rf"(?:{homes})(?![\w-])", "~", without_credentials(Secrets([]).redact(value)))
