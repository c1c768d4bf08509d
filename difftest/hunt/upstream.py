"""A finding as a bug report for the engine's maintainers. difftest posts nothing."""

from __future__ import annotations

import json
from collections.abc import Sequence

from difftest.hunt.ledger import Bug


def trigger(bug: Bug) -> str:
    """Return what a user has to do to meet the bug."""
    given = [json.dumps(part) for part in (bug.config, bug.args) if part]
    return " and ".join(given) if given else "the default config"


def report(bug: Bug, case: str, rows: Sequence[tuple[int, float, float]], reference: str) -> str:
    effect = "gives wrong results without an error" if bug.silent else "crashes"
    lines = [
        f"# [Bug] {bug.types[0]} {effect}" + ("" if bug.default and not bug.config else f": {bug.trigger}"),
        "",
        f"{bug.engine} {bug.last_seen} against {reference}, on a small checkpoint with random weights.",
        "It ran on a CPU, with PyTorch substitutes for the GPU kernels.",
        "",
        f"- Trigger: `{trigger(bug)}`",
        f"- Source: `{bug.source}`",
        "",
        *_fenced(bug.message, "text"),
    ]
    if rows:
        lines += ["Log-probabilities from the public API, with no hooks:", ""]
        lines += [f"| Position | {bug.engine} | transformers |", "|---|---|---|"]
        lines += [*(f"| {at} | {ours:.5f} | {theirs:.5f} |" for at, ours, theirs in rows), ""]
    lines += [
        "To reproduce it, save this as `case.yaml` and run `difftest run case.yaml`."
        + " For a script that needs only the engine and transformers, run `difftest bisect case.yaml`."
        * ("images" not in case),
        "",
        *_fenced(case.rstrip(), "yaml"),
    ]
    return "\n".join(lines)


def _fenced(text: str, language: str) -> list[str]:
    fence = "```"
    while fence in text:
        fence += "`"
    return [fence + language, text, fence, ""]
