"""The result of the checkpoint stage."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from difftest.errors import ExitCode
from difftest.findings import Code, Finding, Gap, Stage


@dataclass
class CheckResult:
    findings: list[Finding] = field(default_factory=list)
    gaps: list[Gap] = field(default_factory=list)
    checked: int = 0
    """The number of files and tensors that were checked."""

    @property
    def exit_code(self) -> ExitCode:
        if any(finding.severity == "error" for finding in self.findings):
            return ExitCode.DIVERGED
        return ExitCode.OK if self.checked else ExitCode.COULD_NOT_TEST

    def error(self, code: Code, *lines: str, **place: Any) -> None:
        """Record an error. ``place`` is any of ``file``, ``key``, ``location`` and ``layer``."""
        self._add(code, lines, severity="error", at_fault="checkpoint", **place)

    def warning(self, code: Code, *lines: str, **place: Any) -> None:
        self._add(code, lines, **{"severity": "warning", "at_fault": "checkpoint", **place})

    def not_installed(self, code: Code, *lines: str, **place: Any) -> None:
        """Warn of something that this installation lacks. Another may have it, so the checkpoint is not blamed."""
        self.warning(code, *lines, at_fault="unknown", **place)

    def gap(self, reason: str, location: str | None = None) -> None:
        self.gaps.append(Gap(stage=Stage.CHECKPOINT, location=location, reason=reason))

    def _add(self, code: Code, lines: tuple[str, ...], **fields: Any) -> None:
        message = "\n".join(line for line in lines if line)
        self.findings.append(Finding(code=code, stage=Stage.CHECKPOINT, message=message, **fields))
