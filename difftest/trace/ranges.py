"""Write sets of layers, positions or heads briefly, as in ``0-3, 7``."""

from collections.abc import Iterable


def ranges(numbers: Iterable[int]) -> list[str]:
    """Return each run of consecutive numbers as text, in ascending order."""
    return [f"{start}-{stop - 1}" if stop - start > 1 else str(start) for start, stop in runs(sorted(set(numbers)))]


def runs(numbers: Iterable[int]) -> list[list[int]]:
    """Return the [start, stop) of each run of consecutive numbers, in the given order."""
    if isinstance(numbers, range) and numbers.step == 1:
        return [[numbers.start, numbers.stop]] if numbers else []
    found: list[list[int]] = []
    for number in numbers:
        if found and found[-1][1] == number:
            found[-1][1] += 1
        else:
            found.append([number, number + 1])
    return found
