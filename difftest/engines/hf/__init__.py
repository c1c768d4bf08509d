"""transformers as an engine under test. The reference also loads its model with this code."""
