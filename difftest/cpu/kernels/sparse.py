"""Sparse (DSA) attention, for sequences in which the indexer selects every key.

There it equals dense attention. In a longer sequence the selection depends on FP8 scores, so the CPU route refuses it.
"""

from difftest.errors import CouldNotTest

NAME = "sparse attention without its indexer"


def require_all_selected(length: int, selected: int, key: str = "index_topk") -> None:
    if length > selected:
        raise CouldNotTest(
            f"difftest's CPU route runs sparse attention on up to {key} = {selected} tokens, and a request has "
            f"{length}. Use shorter inputs and effort: quick, or run on a GPU."
        )
