"""Format the result of a check as lines of plain text."""

from __future__ import annotations

from difftest.checkpoint.check.result import CheckResult
from difftest.checkpoint.check.wording import count


def summary(name: str, result: CheckResult) -> list[str]:
    errors = sum(finding.severity == "error" for finding in result.findings)
    tally = f"{count(errors, 'error')}, {count(len(result.findings) - errors, 'warning')}"
    lines = [
        f"{name}: {tally} in {result.checked:,} files and tensors" if result.checked else f"{name}: nothing checked"
    ]
    for finding in result.findings:
        place = ": ".join(filter(None, (finding.file, finding.key or finding.location)))
        lines += ["", f"{finding.severity} [{finding.code}] {place}"]
        lines += [f"  {line}" for line in finding.message.split("\n")]
    if result.gaps:
        lines += ["", "Not checked:", *(f"  {gap.reason}" for gap in result.gaps)]
    return lines
