"""What every task of a batch is told."""

import hashlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Protocol, TypeVar

import difftest
from difftest.case import Case

PACKAGE = Path(difftest.__file__).parent
T = TypeVar("T")


class Hider(Protocol):
    def hide(self, value: T) -> T: ...


@cache
def code_digest() -> str:
    digest = hashlib.sha256()
    for path in sorted(PACKAGE.rglob("*.py")):
        digest.update(f"{path.relative_to(PACKAGE)}\0".encode() + path.read_bytes() + b"\0")
    return digest.hexdigest()


@dataclass(frozen=True, kw_only=True)
class TaskOptions:
    out: Path
    """On the driver's machine."""
    install: bool
    require_gpu: bool
    served: bool
    reuse: bool
    secrets: Callable[[Iterable[Case]], Hider]
    """Called on the node, whose environment holds secrets that the driver does not know."""
    code: str = field(default_factory=code_digest, init=False)
    """Of the driver's difftest."""
