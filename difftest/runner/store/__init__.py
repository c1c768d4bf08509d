"""Stored traces of earlier runs, keyed by a digest of everything that could affect them. See docs/store.md."""

from difftest.runner.store.entries import Entry, Store
from difftest.runner.store.key import Key, Keys

__all__ = ["Entry", "Key", "Keys", "Store"]
