"""Divide the visible GPUs among pytest-xdist's workers. The runner serialises engines whose shares overlap."""

import os
from collections.abc import Sequence

from difftest import environments
from difftest.case import Case, Setup
from difftest.environments import devices

_VARIABLES = ("HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES")


def share(gpus: Sequence[str], worker: int, workers: int, needed: int) -> list[str]:
    """Return this worker's GPUs: an equal share, or `needed` adjacent GPUs if that is more.

    If there are too few, return all of them, so that the runner reports the real number.
    """
    usual = max(1, len(gpus) // workers)
    size = max(usual, needed)
    if size >= len(gpus):
        return list(gpus)
    # Starting from the worker's usual share keeps a multi-GPU case from blocking most other workers.
    start = min(worker % (len(gpus) // usual) * usual // size * size, len(gpus) - size)
    return list(gpus[start : start + size])


def on_own_gpus(case: Case, worker: int, workers: int) -> Case:
    """Return `case` with each setup restricted to this worker's GPUs, unless its `env` already selects devices."""
    count = devices.gpu_count()
    if count < 2:
        return case
    variables = [name for name in _VARIABLES if name in os.environ]
    # The user's device names are kept, since not every engine accepts a UUID.
    listed = os.environ[variables[0]].split(",") if variables else map(str, range(count))
    gpus = [name.strip() for name in listed][:count]

    def placed(setup: Setup) -> Setup:
        if any(name in setup.env for name in (*_VARIABLES, "ROCR_VISIBLE_DEVICES")):
            return setup
        own = ",".join(share(gpus, worker, workers, case.gpus_needed(setup)))
        return setup.model_copy(update={"env": setup.env | dict.fromkeys(variables or ["CUDA_VISIBLE_DEVICES"], own)})

    setups = case.engines or [setup for setup in case.candidates if environments.available(setup)] or case.candidates
    return case.model_copy(update={"engines": setups}).map_setups(placed)
