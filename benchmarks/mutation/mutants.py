"""A mutant, and the seeded order in which mutants are drawn."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import PurePosixPath

from benchmarks.mutation.operators import Edit

TUNING_SEED, _TUNING_SHARE = 0, 5
"""The tuning seed draws from one line in five, and every other seed from the rest."""


@dataclass(frozen=True, kw_only=True)
class Mutant:
    engine: str
    component: str
    model: str
    file: str
    """The path inside the engine's package."""
    edit: Edit

    @property
    def line(self) -> str:
        return f"{self.engine}/{self.file}:{self.edit.line}"

    @property
    def id(self) -> str:
        return f"{self.engine}/{self.file}:{self.edit.id}"

    @property
    def module(self) -> str:
        return module_of(self.engine, self.file)


def module_of(engine: str, file: str) -> str:
    return ".".join((engine, *PurePosixPath(file).with_suffix("").parts)).removesuffix(".__init__")


def drawn(mutants: Iterable[Mutant], seed: int) -> list[Mutant]:
    """Return the seed's mutants in its order. The order of two mutants does not depend on which others exist."""
    own = (mutant for mutant in mutants if (_hash(mutant.line) % _TUNING_SHARE == 0) == (seed == TUNING_SEED))
    return sorted(own, key=lambda mutant: _hash(f"{seed} {mutant.id}"))


def _hash(text: str) -> int:
    return int.from_bytes(hashlib.sha256(text.encode()).digest()[:8])
