"""Divide a batch's runs among the jobs of a CI matrix, and check that a set of reports covers them all."""

import hashlib
import json
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

from difftest import __version__
from difftest.errors import BadUsage

Run = tuple[str, str | None]
"""A case's name and a dtype. Neither depends on where the repository is checked out."""
_LISTED = 10
_MAY_DIFFER = ("--dtype", "--engines", "--timeout", "--inputs", "--reference-model")
"""Flags that shards need not share. The first two are checked separately, and the last two take local paths."""


@dataclass(frozen=True, kw_only=True)
class Shard:
    index: int
    """The shard's number, counted from 1."""
    count: int
    runs: int
    """The number of runs in all shards together."""
    digest: str
    """A hash of the list of those runs and of difftest's version."""
    engines: list[str]
    """The setups of those runs. A matrix may have a complete set of shards for each choice of setups."""

    def __str__(self) -> str:
        return f"{self.index}/{self.count}"

    @property
    def size(self) -> int:
        return len(range(self.index - 1, self.runs, self.count))

    def summary(self) -> str:
        if self.size:
            return f"Shard {self} holds {self.size} of {self.runs} runs."
        return f"Shard {self} is empty: there are more shards than runs ({self.runs})."


@dataclass(frozen=True, kw_only=True)
class FinishedShard(Shard):
    flags: list[str] | None
    """The flags that the shard ran with and that all shards must share. None if its report does not record them."""


def finished(shard: Shard, arguments: Sequence[str]) -> FinishedShard:
    """Add the flags to `shard`. `arguments` are those of any one of its runs: a target, then flags."""
    flags = [word for before, word in pairwise(arguments) if before not in _MAY_DIFFER and word not in _MAY_DIFFER]
    return FinishedShard(**vars(shard), flags=flags if arguments else None)


def parse(text: str, flag: str) -> tuple[int, int]:
    found = re.fullmatch(r"(\d{1,9})/(\d{1,9})", text.strip(), re.ASCII)
    if not found or not 1 <= int(found[1]) <= int(found[2]):
        raise BadUsage(f'{flag}: expected I/N with I from 1 to N, such as 1/4, found "{text}".')
    return int(found[1]), int(found[2])


def divide(runs: Iterable[Run], engines: Iterable[str], index: int, count: int) -> tuple[Shard, set[Run]]:
    """Return a shard and its runs. Sorted runs are assigned round-robin, since neighbours tend to cost the same."""
    ordered = sorted(set(runs), key=lambda run: (run[0], run[1] or ""))
    digest = hashlib.sha256(json.dumps([__version__, ordered]).encode()).hexdigest()[:16]
    shard = Shard(index=index, count=count, runs=len(ordered), digest=digest, engines=sorted(set(engines)))
    return shard, set(ordered[index - 1 :: count])


def check_complete(reports: Sequence[tuple[Path, FinishedShard]]) -> None:
    """Raise unless the reports are exactly the shards of one batch, each given once."""
    sets: dict[tuple[str, ...], dict[int, Path]] = {}
    asked: dict[tuple[str, ...], tuple[Path, list[str]]] = {}
    for path, shard in reports:
        first_path, first = reports[0]
        if shard.count != first.count:
            raise BadUsage(f"{first_path} is shard {first}, and {path} is shard {shard}. Give every job the same N.")
        if (shard.digest, shard.runs) != (first.digest, first.runs):
            raise BadUsage(
                f"{first_path} and {path} are shards of different lists of cases. "
                "Give every job the same commit, targets, dtypes and version of difftest."
            )
        seen = sets.setdefault(tuple(shard.engines), {})
        if shard.index in seen:
            raise BadUsage(f"{seen[shard.index]} and {path} are both shard {shard}. Give each shard once.")
        seen[shard.index] = path
        if shard.flags is not None:
            other, flags = asked.setdefault(tuple(shard.engines), (path, shard.flags))
            if flags != shard.flags:
                theirs, ours = (" ".join(words) or "no flags" for words in (flags, shard.flags))
                raise BadUsage(f"{other} ran with {theirs}, and {path} with {ours}. Give every job the same flags.")
    for engines, seen in sets.items():
        count = reports[0][1].count
        if absent := count - len(seen):
            missing = [f"{i}/{count}" for i in range(1, min(count, len(seen) + _LISTED) + 1) if i not in seen]
            more = f" and {absent - len(missing)} more" if absent > len(missing) else ""
            which = f" for {', '.join(engines)}" if len(sets) > 1 else ""
            raise BadUsage(f"--from lacks shard {', '.join(missing)}{more}{which}. Give the report of every shard.")
