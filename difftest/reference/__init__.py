"""The transformers side of a run: plan the inputs, then replay each capture to measure its error."""
