"""How many GPUs a set-up takes, where there are any."""

import math
import re

from difftest.case import Case, Setup

_PARALLEL = re.compile(r"(tensor|pipeline|data)_parallel_size|(tp|pp|dp)_size")


def gpus_needed(case: Case, setup: Setup) -> int:
    sizes = {key: size for key, size in setup.args.items() if _PARALLEL.fullmatch(key) and isinstance(size, int)}
    tensor = 1 if {"tensor_parallel_size", "tp_size"} & sizes.keys() else case.tensor_parallel
    return max(case.requires.gpus, case.tensor_parallel, tensor * math.prod(sizes.values()))
