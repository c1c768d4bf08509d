"""Load and store large blocks with NumPy. The interpreter's own loop takes about 100 ns for each element."""

from types import SimpleNamespace
from typing import Any

import numpy as np
from triton.runtime import interpreter

from difftest.cpu.patching import Overlay

_LARGE = 512


def install() -> None:
    native = interpreter._interpreter

    def load(pointers: np.ndarray, mask: np.ndarray, other: np.ndarray, dtype: np.dtype) -> np.ndarray:
        if other.dtype != dtype or (found := _locate(pointers, mask, other)) is None:
            return native.load(pointers, mask, other, dtype)
        loaded = other.copy()
        loaded[mask] = found[0][found[1]]
        return loaded

    def store(pointers: np.ndarray, values: np.ndarray, mask: np.ndarray) -> None:
        if (found := _locate(pointers, mask, values)) is None:
            native.store(pointers, values, mask)
        else:
            found[0][found[1]] = values[mask]

    interpreter._interpreter = Overlay(native, load=load, store=store)


def _locate(pointers: np.ndarray, mask: np.ndarray, like: np.ndarray) -> tuple[np.ndarray, Any] | None:
    """Return an array over the memory that the unmasked pointers span, and their indices in it."""
    if pointers.size < _LARGE or mask.dtype != bool or not pointers.shape == mask.shape == like.shape:
        return None
    addresses = pointers[mask].view(np.int64)
    if not addresses.size:
        return np.empty(0, like.dtype), addresses
    first, size = int(addresses.min()), like.itemsize
    offsets = addresses - first
    if first <= 0 or np.bitwise_or.reduce(offsets) % size:
        return None
    indices = offsets // size
    layout = {"version": 3, "typestr": like.dtype.str, "shape": (int(indices.max()) + 1,), "data": (first, False)}
    return np.asarray(SimpleNamespace(__array_interface__=layout)), indices
