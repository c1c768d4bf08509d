"""The levels of effort. Each includes the workload of the one before it."""

from typing import Literal, get_args

Effort = Literal["quick", "standard", "deep"]
EFFORTS: tuple[Effort, ...] = get_args(Effort)
