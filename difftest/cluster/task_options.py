"""The options that are sent with every Ray task."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

import difftest
from difftest.runner import Runner, RunOptions

PACKAGE = Path(difftest.__file__).parent

Job = str | None | Callable[[Runner], object]
"""The dtype to run a case in, or a function to call instead. The case then only names the job."""


@cache
def code_digest() -> str:
    """Return a digest of difftest's Python files, to check that a node runs the same code as the driver."""
    digest = hashlib.sha256()
    for path in sorted(PACKAGE.rglob("*.py")):
        digest.update(f"{path.relative_to(PACKAGE)}\0".encode() + path.read_bytes() + b"\0")
    return digest.hexdigest()


@dataclass(frozen=True, kw_only=True)
class TaskOptions:
    out: Path
    """The output folder on the driver's machine."""
    run: RunOptions
    code: str = field(default_factory=code_digest, init=False)
    """The `code_digest` of the driver's difftest."""
