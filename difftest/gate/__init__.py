"""Weigh results against a baseline: only what is worse than it fails."""

from difftest.gate.baseline import Baseline, can_be_recorded, read_baseline, write_baseline
from difftest.gate.changes import Change, accepted, exit_code, weigh
from difftest.gate.entries import entries_of
from difftest.gate.shards import share_of

__all__ = [
    "Baseline",
    "Change",
    "accepted",
    "can_be_recorded",
    "entries_of",
    "exit_code",
    "read_baseline",
    "share_of",
    "weigh",
    "write_baseline",
]
