"""A substitute for the allocators with which engines give their GPU memory back while they sleep."""

from collections.abc import Iterable
from typing import Any

NAME = "sleep (discarded parameters are filled with NaN)"
_NOT_A_NUMBER = 0xFF
"""The byte that, repeated, is a NaN in every float type of the engines."""


def discard(parameters: Iterable[Any]) -> None:
    """Overwrite the parameters' memory, so that one which the next update does not restore cannot go unnoticed."""
    for parameter in parameters:
        parameter.untyped_storage().fill_(_NOT_A_NUMBER)
