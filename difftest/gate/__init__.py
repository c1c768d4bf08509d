"""Compare results with a baseline. Only what is worse than the baseline fails."""

from difftest.gate.baseline import Baseline, read_baseline
from difftest.gate.decision import decide
from difftest.gate.shards import entries_for_shard

__all__ = ["Baseline", "decide", "entries_for_shard", "read_baseline"]
