"""Read a pasted launch line. No shell runs it, and the engine's own parser reads its options later."""
