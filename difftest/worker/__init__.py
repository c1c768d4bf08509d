"""The processes that host an engine, in the engine's own interpreter."""
