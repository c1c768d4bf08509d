"""Alarms on clean runs that were traced to the engine's source. Any other alarm on a clean run counts as false."""

from __future__ import annotations

from dataclasses import dataclass
from fnmatch import fnmatchcase

from benchmarks.detection.results import Result


@dataclass(frozen=True)
class EngineBug:
    engine: str
    families: tuple[str, ...]
    code: str
    location: str
    """A glob."""
    evidence: str


BUGS = (
    EngineBug(
        "sglang",
        ("mistral",),
        "sliding-window",
        "*.self_attn",
        "`models/mistral.py` builds Llama's attention, which never reads `sliding_window`.",
    ),
    EngineBug(
        "sglang",
        ("phi",),
        "exception",
        "*.self_attn",
        "`models/phi.py` builds `qkv_proj` without `num_key_value_heads`, and fails to load.",
    ),
    EngineBug(
        "sglang",
        ("olmoe",),
        "exception",
        "*.k_norm.weight",
        "`models/olmoe.py` builds `k_norm` as wide as the queries, and fails to load fewer key heads.",
    ),
)


def bug_behind(result: Result) -> EngineBug | None:
    """It has to account for every cause, so that a false alarm cannot hide behind it."""
    for bug in BUGS:
        if (
            result.causes
            and result.engine == bug.engine
            and result.subject in bug.families
            and all(
                cause.code == bug.code and fnmatchcase(cause.location or "", bug.location) for cause in result.causes
            )
        ):
            return bug
    return None
