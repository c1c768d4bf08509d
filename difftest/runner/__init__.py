"""Run a case: prepare the reference, capture each engine, and judge the evidence."""

from difftest.runner.options import RunOptions
from difftest.runner.runner import Runner

__all__ = ["RunOptions", "Runner"]
