"""Select the part of a baseline that one shard is responsible for."""

from collections.abc import Iterable

from difftest.gate.baseline import Baseline

_DTYPES = ("float32", "bfloat16", "float16")


def entries_for_shard(
    baseline: Baseline, own: Iterable[tuple[str, str | None]], others: Iterable[tuple[str, str | None]]
) -> Baseline:
    """Return the baseline without the entries that only other shards run.

    `own` and `others` list runs as (case name, dtype). An entry that belongs to no shard is kept, so that a deleted
    case is still reported.
    """
    elsewhere = _ids(others) - _ids(own)
    return {key: entry for key, entry in baseline.items() if key[0] not in elsewhere}


def _ids(runs: Iterable[tuple[str, str | None]]) -> set[str]:
    """Return the case ids that the runs can have. A run with no dtype uses the checkpoint's, which is not known yet."""
    ids: set[str] = set()
    for name, dtype in runs:
        ids.update([f"{name}-{dtype}"] if dtype else [name, *(f"{name}-{any_dtype}" for any_dtype in _DTYPES)])
    return ids
