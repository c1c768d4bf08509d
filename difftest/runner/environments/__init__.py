"""The interpreter that each engine runs in: the user's own, or one that difftest installs into its cache."""

from difftest.runner.environments.cache import cache_dir
from difftest.runner.environments.interpreter import Interpreter
from difftest.runner.environments.lookup import available, find

__all__ = ["Interpreter", "available", "cache_dir", "find"]
