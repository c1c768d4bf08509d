"""Run model code that may fail because difftest changed it."""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager

from difftest.errors import stop_if_exhausted


@contextmanager
def attempt() -> Iterator[None]:
    """Log an exception and go on after the block. The change then counts as not made, which is no finding."""
    try:
        yield
    except Exception as error:
        stop_if_exhausted(error)
        traceback.print_exc()
