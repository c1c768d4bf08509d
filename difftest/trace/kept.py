"""The index of the tensors that `--keep-tensors` saved for one engine and run. docs/tensors.md describes the files."""

from __future__ import annotations

from dataclasses import dataclass, field

from difftest.trace.replay import Side

INDEX = "index.json"
_KINDS = {"in": "input", "out": "output"}


def kind_of(side: Side) -> str:
    return _KINDS.get(side, side)


@dataclass(kw_only=True)
class KeptFile:
    module: str
    input: str
    kind: str
    file: str
    """The path, relative to the index."""


@dataclass(kw_only=True)
class KeptIndex:
    format: int = 1
    files: list[KeptFile] = field(default_factory=list)
    """The files, by input and then in the order in which they were compared."""
    first_divergence: KeptFile | None = None
    """The file that shows the first divergence, if its module was kept."""
