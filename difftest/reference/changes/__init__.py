"""Give the reference an engine's wrong settings and weights, and replay the engine's capture with them."""
