"""A script that shows a divergence with only transformers and the engine, for a bug report.

An engine takes part through a module `standalone` beside its adapter. docs/adding-an-engine.md lists its names.
"""
