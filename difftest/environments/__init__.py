"""The interpreter that each engine runs in: the user's own, or one that difftest installs into its cache."""

from difftest.environments.cache import cache_dir
from difftest.environments.interpreter import Interpreter
from difftest.environments.lookup import available, find

__all__ = ["Interpreter", "available", "cache_dir", "find"]
