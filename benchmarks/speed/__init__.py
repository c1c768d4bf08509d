"""difftest's time and memory, compared with testing without it. See docs/speed.md."""
