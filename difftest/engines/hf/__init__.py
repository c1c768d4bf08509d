"""transformers: the reference that plans a run and replays each capture, and an engine like the others."""
