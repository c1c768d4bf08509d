"""The outcome of one check of the machine."""

from dataclasses import dataclass
from typing import Literal

Status = Literal["ok", "warning", "failed"]


@dataclass(frozen=True)
class Check:
    name: str
    status: Status
    """After ``failed`` nothing can be tested. After ``warning`` some cases cannot, or run on other kernels."""
    detail: str
    fix: str | None = None
    engine: str | None = None
    """The engine that the check is about. None if it is about the machine alone."""
