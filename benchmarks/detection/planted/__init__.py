"""Patches, in one file for each stage. They run inside the engines, and use nothing of difftest's."""
