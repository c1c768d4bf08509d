"""Write sets of layers, positions or heads briefly, as in ``0-3, 7``."""

from collections.abc import Iterable
from itertools import groupby


def ranges(numbers: Iterable[int]) -> list[str]:
    """Return each run of consecutive numbers as text, in ascending order."""
    groups = groupby(enumerate(sorted(set(numbers))), key=lambda pair: pair[1] - pair[0])
    runs = ([number for _, number in group] for _, group in groups)
    return [f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs]
