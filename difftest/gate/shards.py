"""The part of a baseline that one shard answers for."""

from collections.abc import Iterable

from difftest.gate.baseline import Baseline

_DTYPES = ("float32", "bfloat16", "float16")


def share_of(
    baseline: Baseline, own: Iterable[tuple[str, str | None]], others: Iterable[tuple[str, str | None]]
) -> Baseline:
    """Runs are a case's name and a dtype. What belongs to no shard stays in, so that a deleted case is still missed."""
    elsewhere = _ids(others) - _ids(own)
    return {key: entry for key, entry in baseline.items() if key[0] not in elsewhere}


def _ids(runs: Iterable[tuple[str, str | None]]) -> set[str]:
    """A run in the checkpoint's dtype learns it only by running."""
    ids: set[str] = set()
    for name, dtype in runs:
        ids.update([f"{name}-{dtype}"] if dtype else [name, *(f"{name}-{any_dtype}" for any_dtype in _DTYPES)])
    return ids
