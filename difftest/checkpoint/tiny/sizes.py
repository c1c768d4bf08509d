"""A tensor's new shape where no class can be built to tell: each size is read as arithmetic on config values."""

from __future__ import annotations

import itertools
import re
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

from difftest.checkpoint.keys import leaves
from difftest.checkpoint.layers import TOWER

_A_SIZE = re.compile(r"size|dim|head|rank|expert|width|channels|embd|d_model|d_ff|d_inner|d_state|d_ssm|groups|expand")
_NO_SIZE = re.compile(r"token|layer|window|chunk|topk|top_k|per_tok|rope_(sc|par)|quantization|image_size|_group$")
_COUNT = re.compile(r"heads?$|groups$|shared_experts$|expand$")
_FOREIGN = (
    (re.compile(r"attn|attention"), re.compile(r"intermediate|expert|ffn")),
    (re.compile(r"merger|projector"), re.compile(r"head|intermediate|expert")),
    (re.compile(r"mlp|moe|feed_forward|ffn"), re.compile(r"head|rank")),
)
"""Parts of a model, and the keys that seldom size them."""
_WORDS = {"q": "attention", "o": "attention", "k": "key", "v": "value", "mlp": "intermediate", "experts": "moe"}


@dataclass(frozen=True)
class _Reading:
    new: int
    cost: int
    keys: frozenset[str]


class Sizes:
    def __init__(self, old: dict[str, Any], new: dict[str, Any]) -> None:
        after = dict(leaves(new))
        self._values = {
            key: (value, after[key])
            for key, value in leaves(old)
            if type(value) is int and value > 0 and _A_SIZE.search(key) and not _NO_SIZE.search(key) and key in after
        }
        self._readings = {tower: self._read(tower) for tower in (False, True)}
        self.guessed: set[str] = set()
        """Tensors with a size that could be read in two ways, or in none."""

    def shape(self, name: str, old: tuple[int, ...]) -> tuple[int, ...]:
        return tuple(self._size(name, size) for size in old)

    def _size(self, name: str, size: int) -> int:
        readings = self._readings[bool(TOWER.search(name))].get(size)
        if size <= 4 or not readings:
            if size > 64:
                self.guessed.add(name)
            return size
        words = {_WORDS.get(word, word) for word in re.split(r"[._]", name)} - {"weight", "bias", "model", "proj"}

        def rank(reading: _Reading) -> int:
            theirs = {word for key in reading.keys for word in re.split(r"[._]", key)}
            astray = any(part.search(name) and keys.search(" ".join(reading.keys)) for part, keys in _FOREIGN)
            return reading.cost - bool(words & theirs) + 10 * astray

        best = min(map(rank, readings))
        found = [reading.new for reading in readings if rank(reading) == best]
        if len(set(found)) > 1:
            self.guessed.add(name)
        return found[0]

    def _read(self, tower: bool) -> dict[int, list[_Reading]]:
        values = {key: pair for key, pair in self._values.items() if tower or not TOWER.search(key)}
        terms = [
            (old, _Reading(new, 2 + (tower and not TOWER.search(key)), frozenset([key])))
            for key, (old, new) in values.items()
        ]
        counts = [term for term in terms if _COUNT.search(min(term[1].keys))]
        widths = [term for term in terms if term not in counts]
        counts += [(old * old, _Reading(r.new * r.new, r.cost, r.keys)) for old, r in terms if "merge" in min(r.keys)]
        widths += _implied_heads(values)
        narrow = [term for term in widths if re.search("head|rank|state", min(term[1].keys))]
        sums = [_sum(a, b) for a, b in itertools.combinations(narrow, 2)]
        products = [_product(count, each) for count in counts for each in [*widths, *sums]]
        simple = [*counts, *widths, *sums, *products]
        multiples = [(old * n, _Reading(r.new * n, r.cost + n + n % 2, r.keys)) for old, r in simple for n in (2, 3, 4)]
        # Fused projections: queries, then keys and values.
        plain = [term for term in products if len(term[1].keys) == 2]
        fused = [_sum(a, (2 * old, _Reading(2 * b.new, b.cost, b.keys))) for a in plain for old, b in plain]
        readings = defaultdict(list)
        for old, reading in (*simple, *multiples, *fused):
            readings[old].append(reading)
        return readings


Term = tuple[int, _Reading]


def _implied_heads(values: dict[str, tuple[int, int]]) -> list[Term]:
    terms = []
    for key, (hidden, new_hidden) in values.items():
        heads = values.get(key.replace("hidden_size", "num_attention_heads")) if key.endswith("hidden_size") else None
        if heads and hidden % heads[0] == 0:
            terms.append((hidden // heads[0], _Reading(new_hidden // heads[1], 3, frozenset(["head_dim"]))))
    return terms


def _sum(first: Term, second: Term) -> Term:
    (a, left), (b, right) = first, second
    return a + b, _Reading(left.new + right.new, left.cost + right.cost + 1, left.keys | right.keys)


def _product(first: Term, second: Term) -> Term:
    (a, left), (b, right) = first, second
    return a * b, _Reading(left.new * right.new, left.cost + right.cost - 1, left.keys | right.keys)
