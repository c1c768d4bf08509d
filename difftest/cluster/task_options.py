"""What every task of a batch is told."""

import hashlib
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

import difftest
from difftest.runner import RunOptions

PACKAGE = Path(difftest.__file__).parent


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
    run: RunOptions
    code: str = field(default_factory=code_digest, init=False)
    """Of the driver's difftest."""
