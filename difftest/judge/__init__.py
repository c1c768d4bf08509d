"""Derive findings from a plan, a capture and its replay. The judge is engine-independent and loads no model."""

from difftest.judge.evidence import Evidence
from difftest.judge.verdict import conclude

__all__ = ["Evidence", "conclude"]
