"""A tensor's new shape where no class can be built to tell: each size is read as arithmetic on config values."""

from __future__ import annotations

import itertools
import re
from collections import defaultdict
from dataclasses import dataclass, replace
from typing import Any

from difftest.checkpoint.keys import leaves
from difftest.checkpoint.layers import TOWER

_A_SIZE = re.compile(
    r"size|dim|head|rank|expert|width|channels|embd|d_model|d_ff|d_inner|d_state|d_ssm|groups|expand|position"
)
_NO_SIZE = re.compile(r"token|layer|window|chunk|topk|top_k|per_tok|rope_(sc|par)|quantization|image_size|_group$")
_COUNT = re.compile(r"heads?$|groups$|shared_experts$|expand$")
_FOREIGN = (
    (re.compile(r"attn|attention"), re.compile(r"intermediate|expert|ffn")),
    (re.compile(r"self_attn\.[qkvo]_proj"), re.compile(r"linear_(num|key|value)|mamba")),
    (re.compile(r"merger|projector"), re.compile(r"head|intermediate|expert")),
    (re.compile(r"mlp|moe|feed_forward|ffn"), re.compile(r"head|rank")),
)
"""Parts of a model, and the keys that seldom size them."""
_NATIVE = (
    (re.compile(r"\.[kv]_proj\."), 0, re.compile(r"(key_value|kv|\bnum)_heads|linear_attn")),
    (re.compile(r"\.q(_b)?_proj\."), 0, re.compile(r"(attention|\bnum)_heads")),
    (re.compile(r"\.kv_b_proj\."), 0, re.compile(r"nope")),
    (re.compile(r"\.o_proj\."), 1, re.compile(r"(attention|value|\bnum)_heads")),
    (re.compile(r"linear_attn\.in_proj_z"), 0, re.compile(r"value_heads")),
    (re.compile(r"linear_attn\.out_proj"), 1, re.compile(r"value_heads")),
    (re.compile(r"\.(gate|router)\.(weight|bias|e_score)"), 0, re.compile(r"experts$")),
)
"""Axes that the usual names tie to a kind of key."""
_WORDS = {"q": "attention", "o": "attention", "k": "key", "v": "value", "mlp": "intermediate", "experts": "moe"}


@dataclass(frozen=True)
class _Reading:
    old: int
    new: int
    cost: int
    keys: frozenset[str]

    def __add__(self, other: _Reading) -> _Reading:
        return _Reading(self.old + other.old, self.new + other.new, self.cost + other.cost + 1, self.keys | other.keys)

    def __mul__(self, other: _Reading) -> _Reading:
        return _Reading(self.old * other.old, self.new * other.new, self.cost + other.cost - 1, self.keys | other.keys)

    def times(self, factor: int, cost: int = 0) -> _Reading:
        return _Reading(self.old * factor, self.new * factor, self.cost + cost, self.keys)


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
        return tuple(self._size(name, axis, size) for axis, size in enumerate(old))

    def _size(self, name: str, axis: int, size: int) -> int:
        readings = self._readings[bool(TOWER.search(name))].get(size)
        if size <= 4 or not readings:
            if size > 64:
                self.guessed.add(name)
            return size
        words = {_WORDS.get(word, word) for word in re.split(r"[._]", name)} - {"weight", "bias", "model", "proj"}
        native = [keys for part, which, keys in _NATIVE if which == axis and part.search(name)]

        def rank(reading: _Reading) -> int:
            theirs = {word for key in reading.keys for word in re.split(r"[._]", key)}
            astray = any(part.search(name) and keys.search(" ".join(reading.keys)) for part, keys in _FOREIGN)
            astray |= any(not any(map(keys.search, reading.keys)) for keys in native)
            return reading.cost - bool(words & theirs) + 10 * astray

        best = min(map(rank, readings))
        found = [reading.new for reading in readings if rank(reading) == best]
        if len(set(found)) > 1:
            self.guessed.add(name)
        return found[0]

    def _read(self, tower: bool) -> dict[int, list[_Reading]]:
        values = {key: pair for key, pair in self._values.items() if tower or not TOWER.search(key)}
        options = [
            _Reading(old, new, 2 + (tower and not TOWER.search(key)), frozenset([key]))
            for key, (old, new) in values.items()
        ]
        counts = [term for term in options if _COUNT.search(min(term.keys))]
        widths = [term for term in options if term not in counts] + _implied_heads(values)
        counts += [replace(term, old=term.old**2, new=term.new**2) for term in options if "merge" in min(term.keys)]
        narrow = [term for term in widths if re.search("head|rank|state", min(term.keys))]
        sums = [a + b for a, b in itertools.combinations(narrow, 2)]
        products = [count * each for count in counts for each in [*widths, *sums]]
        simple = [*counts, *widths, *sums, *products]
        multiples = [term.times(n, cost=n + n % 2) for term in simple for n in (2, 3, 4)]
        # Fused projections: queries, then keys and values.
        plain = [term for term in products if len(term.keys) == 2]
        fused = [a + b.times(2) for a in plain for b in plain]
        fused += [(a + b).times(2) for a, b in itertools.combinations(plain, 2)]
        # Mamba's input projection fuses the gate, the input, two states per group and one time step per head.
        states = [term for term in plain if re.search("groups.*state|state.*groups", " ".join(term.keys))]
        fused += [(inner + state).times(2) + heads for state in states for inner in plain for heads in counts]
        readings = defaultdict(list)
        for reading in (*simple, *multiples, *fused):
            readings[reading.old].append(reading)
        return readings


def _implied_heads(values: dict[str, tuple[int, int]]) -> list[_Reading]:
    options = []
    for key, (hidden, new_hidden) in values.items():
        heads = values.get(key.replace("hidden_size", "num_attention_heads")) if key.endswith("hidden_size") else None
        if heads and hidden % heads[0] == 0:
            options.append(_Reading(hidden // heads[0], new_hidden // heads[1], 3, frozenset(["head_dim"])))
    return options
