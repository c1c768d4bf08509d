"""Measure false alarms and catches on quantised checkpoints. See docs/quantisation.md."""
