"""Plan and run a case: environments, worker processes and devices."""

from difftest.runner.runner import Runner

__all__ = ["Runner"]
