"""Patches that plant the faults, one file per stage. They run inside the engines, and do not import difftest."""
