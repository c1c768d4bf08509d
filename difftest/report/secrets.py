"""Redact secrets from everything that a run writes, including text in which an engine echoes them."""

import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import TypeVar
from urllib.parse import quote, unquote

from difftest.case import Case
from difftest.errors import CouldNotTest
from difftest.trace.records import map_text

MASK = "[redacted]"

_SECRET_NAME = re.compile(
    r"secret|passw|passphrase|credential|cookie|authorization"
    r"|(token|key)(?![a-z])|(?<![a-z])(auth|pass|pat|pwd?|dsn|sas|keys|creds|jwt|bearer|signature|webhook)(?![a-z])",
    re.IGNORECASE,
)
_SECRET_PARTS = re.compile(
    r"://[^/\s:@]*:([^/\s]+)@|://([^/\s:@]{16,})@|[?&;][\w-]*(?:token|key|secret|password|sig|signature)=([^&;\s]+)"
    r"|\b(?:Bearer|Basic) (\S{8,})"
    r"|\b((?:hf_|gh[pousr]_|github_pat_|glpat-|sk-|xox[a-z]-|AKIA|ASIA|AIza|eyJ)[\w.-]{12,})"
)
_SWITCHES = {"true", "false", "none", "null", "auto", "enabled", "disabled"}
_VOCABULARY = {"code", "severity", "at_fault", "phase", "dtype", "engine"}

T = TypeVar("T")


class Secrets:
    def __init__(self, cases: Iterable[Case], inherited: Mapping[str, str] = os.environ) -> None:
        # A short value from the shell is more likely a setting, and redacting it would garble tensor names.
        values = set(_secrets_in(inherited, shortest=8))
        for case in cases:
            for setup in (*case.candidates, case.reference):
                values.update(_secrets_in(setup.env, shortest=4))
                for name, text in _texts("args", setup.args | {"packages": " ".join(setup.packages)}):
                    values.update(_secrets_in({name: text}, shortest=8))
        spellings = sorted({spelling for value in values for spelling in _spellings(value)}, key=len, reverse=True)
        self._pattern = re.compile("|".join(map(re.escape, spellings))) if spellings else None

    def redact(self, value: T) -> T:
        """Return a copy of a string or a result with every secret redacted."""
        return map_text(value, partial(self._pattern.sub, MASK), _VOCABULARY) if self._pattern else value

    def redact_logs(self, out: Path) -> None:
        """Redact the logs under `out` in place, since they are usually uploaded with the report."""
        if not self._pattern:
            return
        for log in (path for path in (out / "logs").rglob("*") if path.is_file() and not path.is_symlink()):
            try:
                text = log.read_bytes().decode(errors="surrogateescape")
                if self._pattern.search(text):
                    log.write_bytes(self.redact(text).encode(errors="surrogateescape"))
            except OSError as error:
                raise CouldNotTest(f"{log}: cannot redact the secrets that it may contain: {error.strerror}.") from None


def _texts(name: str, value: object) -> Iterator[tuple[str, str]]:
    """Yield each string in a nested argument, with the key nearest to it."""
    if isinstance(value, str):
        yield name, value
    elif isinstance(value, dict):
        for key, item in value.items():
            yield from _texts(str(key), item)
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _texts(name, item)


def _secrets_in(variables: Mapping[str, str], shortest: int) -> Iterator[str]:
    for name, value in variables.items():
        found = [part for match in _SECRET_PARTS.finditer(value) for part in match.groups() if part]
        points_at_a_file = value.startswith("/") and os.path.lexists(value)
        if _SECRET_NAME.search(name) and value.lower() not in _SWITCHES and not points_at_a_file:
            found += [value.strip(), *(line.strip() for line in value.splitlines() if len(line.strip()) >= 8)]
        yield from (part for part in found if len(part) >= shortest)


def _spellings(value: str) -> set[str]:
    """Return the forms that `value` can take in a repr, in JSON or in a URL."""
    encoded = quote(value, safe="", errors="replace")
    return {value, repr(value)[1:-1], json.dumps(value)[1:-1], encoded, unquote(value)}
