"""Redact secrets from everything that a run writes, including text in which an engine echoes them."""

import dataclasses
import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from enum import Enum
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import quote, unquote

from difftest.case import Case
from difftest.errors import CouldNotTest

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
_CREDENTIAL = re.compile(
    r"(?:secret|passw(?:or)?d|passphrase|credential|(?<![a-z])pwd"
    r"|(?:api|access|secret|private|auth|hf)[_-]?(?:key|token))s?",
    re.IGNORECASE,
)
"""The end of a name that is never a setting's, as "token" is in `num_experts_per_token`."""
_ASSIGNED = r"""[\\"']*\s?[=:]\s?[\\"']*"""
_WORD = r"""[^\s\\"',;&{}()\[]+"""
_CREDENTIAL_IN_TEXT = re.compile(rf"({_CREDENTIAL.pattern}){_ASSIGNED}({_WORD})", re.IGNORECASE)
_SWITCHES = {"true", "false", "none", "null", "auto", "enabled", "disabled", "yes", "no", "on", "off", "0", "1", ""}
_VOCABULARY = {"code", "severity", "at_fault", "phase", "dtype", "engine"}

T = TypeVar("T")


class Secrets:
    def __init__(self, cases: Iterable[Case], inherited: Mapping[str, str] = os.environ) -> None:
        # A short value from the shell is more likely a setting, and redacting it would garble tensor names.
        values = set(_secrets_in(inherited, shortest=8))
        self._entries: dict[str, list[Any]] = {}
        """The secrets by name. A number or a very short text can be told from other values only beside its name."""
        for setup in (setup for case in cases for setup in (*case.candidates, case.reference)):
            values.update(self._collect(setup.env, shortest=4))
            values.update(self._collect(setup.args | {"packages": " ".join(setup.packages)}, shortest=8))
            if setup.command is not None:
                values.update(self._collect(setup.command.options(), shortest=8))
                values.update(key for key in setup.command.api_keys if len(key) >= 8)
        spellings = sorted({spelling for value in values for spelling in _spellings(value)}, key=len, reverse=True)
        self._pattern = re.compile("|".join(map(re.escape, spellings))) if spellings else None
        names = "|".join("[_-]".join(map(re.escape, name.split("_"))) for name in self._entries)
        self._named = re.compile(rf"((?:{names}){_ASSIGNED}){_WORD}") if names else None

    def _collect(self, settings: Mapping[str, Any], shortest: int) -> Iterator[str]:
        """Record the secrets in `settings` by name, and yield those that are long enough to be found in any text."""
        for name, value in _entries("", settings):
            # A fraction is a setting, even under a name such as `key_multiplier`.
            text = "" if isinstance(value, dict | list | tuple | float) else str(value)
            found = list(_secrets_in({name: text}, shortest))
            credentials = [*_CREDENTIAL_IN_TEXT.findall(text), *([(name, value)] if _is_credential(name) else [])]
            for key, secret in credentials + [(name, value)] * (bool(found) and not isinstance(value, str)):
                if isinstance(secret, dict | list | tuple):
                    found += [item for _, item in _entries("", secret) if isinstance(item, str) and len(item) >= 8]
                elif _is_setting(str(secret)):
                    continue
                elif len(str(secret)) >= 4:
                    found.append(str(secret))
                self._entries.setdefault(key, []).append(secret)
            yield from found

    def redact(self, value: T) -> T:
        """Return a copy of a string or a result with every secret redacted."""
        return self._redacted(value) if self._pattern or self._named else value

    def _redacted(self, value: Any) -> Any:
        if isinstance(value, str) and not isinstance(value, Enum):
            text = self._pattern.sub(MASK, value) if self._pattern else value
            return self._named.sub(rf"\1{MASK}", text) if self._named else text
        if dataclasses.is_dataclass(value) and not isinstance(value, type):
            names = (field.name for field in dataclasses.fields(value) if field.name not in _VOCABULARY)
            return dataclasses.replace(value, **{name: self._redacted(getattr(value, name)) for name in names})
        if isinstance(value, dict):
            secret = [key for key in value.keys() & self._entries.keys() if value[key] in self._entries[key]]
            return {key: MASK if key in secret else self._redacted(item) for key, item in value.items()}
        return [*map(self._redacted, value)] if isinstance(value, list | tuple) else value

    def redact_logs(self, out: Path) -> None:
        """Redact the logs under `out` in place, since they are usually uploaded with the report."""
        if not (self._pattern or self._named):
            return
        for log in (path for path in (out / "logs").rglob("*") if path.is_file() and not path.is_symlink()):
            try:
                text = log.read_bytes().decode(errors="surrogateescape")
                if (redacted := self.redact(text)) != text:
                    log.write_bytes(redacted.encode(errors="surrogateescape"))
            except OSError as error:
                raise CouldNotTest(f"{log}: cannot redact the secrets that it may contain: {error.strerror}.") from None


def _entries(name: str, value: object) -> Iterator[tuple[str, Any]]:
    """Yield a nested argument and each value in it, with the key nearest to that value."""
    yield name, value
    if isinstance(value, dict):
        for key, item in value.items():
            yield from _entries(str(key), item)
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _entries(name, item)


def _is_credential(name: str) -> bool:
    return bool(re.search(f"{_CREDENTIAL.pattern}$", name, re.IGNORECASE))


def _is_setting(value: str) -> bool:
    """Return whether `value` is a switch or a file's path, and so no secret under any name."""
    points_at_a_file = value.startswith("/") and os.path.lexists(value)
    return value.lower() in _SWITCHES or points_at_a_file


def _secrets_in(variables: Mapping[str, str], shortest: int) -> Iterator[str]:
    for name, value in variables.items():
        found = [part for match in _SECRET_PARTS.finditer(value) for part in match.groups() if part]
        if _SECRET_NAME.search(name) and not _is_setting(value):
            found += [value.strip(), *(line.strip() for line in value.splitlines() if len(line.strip()) >= 8)]
        yield from (part for part in found if len(part) >= shortest)


def _spellings(value: str) -> set[str]:
    """Return the forms that `value` can take in a repr, in JSON or in a URL."""
    encoded = quote(value, safe="", errors="replace")
    return {value, repr(value)[1:-1], json.dumps(value)[1:-1], encoded, unquote(value)}
