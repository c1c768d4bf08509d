"""Run cases again and again on warm workers, for `difftest run --watch`. See docs/watch.md."""

from difftest.watch.watch import Watch

__all__ = ["Watch"]
