"""Traces of earlier runs, each under a digest of everything that could have changed it. See docs/store.md."""

from difftest.runner.store.entries import Entry, Store
from difftest.runner.store.key import Key, Keys

__all__ = ["Entry", "Key", "Keys", "Store"]
