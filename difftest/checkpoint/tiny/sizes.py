"""Work out a tensor's new shape when transformers cannot build the model.

Each size is explained as a formula over config values, such as ``num_attention_heads * head_dim``, which is then
evaluated on the small config. If several formulas give the size, the simplest one that suits the tensor's name is used.
"""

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
_UNLIKELY_KEYS = (
    (re.compile(r"attn|attention"), re.compile(r"intermediate|expert|ffn")),
    (re.compile(r"self_attn\.[qkvo]_proj"), re.compile(r"linear_(num|key|value)|mamba")),
    (re.compile(r"merger|projector"), re.compile(r"head|intermediate|expert")),
    (re.compile(r"mlp|moe|feed_forward|ffn"), re.compile(r"head|rank")),
)
"""Pairs of a module name pattern and the config keys that seldom determine its sizes."""
_LIKELY_KEYS = (
    (re.compile(r"\.[kv]_proj\."), 0, re.compile(r"(key_value|kv|\bnum)_heads|linear_attn")),
    (re.compile(r"\.q(_b)?_proj\."), 0, re.compile(r"(attention|\bnum)_heads")),
    (re.compile(r"\.kv_b_proj\."), 0, re.compile(r"nope")),
    (re.compile(r"\.o_proj\."), 1, re.compile(r"(attention|value|\bnum)_heads")),
    (re.compile(r"linear_attn\.in_proj_z"), 0, re.compile(r"value_heads")),
    (re.compile(r"linear_attn\.out_proj"), 1, re.compile(r"value_heads")),
    (re.compile(r"\.(gate|router)\.(weight|bias|e_score)"), 0, re.compile(r"experts$")),
)
"""Common tensor names, each with an axis and the config keys that usually determine its size."""
_WORDS = {"q": "attention", "o": "attention", "k": "key", "v": "value", "mlp": "intermediate", "experts": "moe"}


@dataclass(frozen=True)
class _Formula:
    """An expression over config ``keys``, with its old and new value. A lower ``cost`` means a likelier formula."""

    old: int
    new: int
    cost: int
    keys: frozenset[str]

    def __add__(self, other: _Formula) -> _Formula:
        return _Formula(self.old + other.old, self.new + other.new, self.cost + other.cost + 1, self.keys | other.keys)

    def __mul__(self, other: _Formula) -> _Formula:
        return _Formula(self.old * other.old, self.new * other.new, self.cost + other.cost - 1, self.keys | other.keys)

    def times(self, factor: int, cost: int = 0) -> _Formula:
        return _Formula(self.old * factor, self.new * factor, self.cost + cost, self.keys)


class SizeSolver:
    def __init__(self, old: dict[str, Any], new: dict[str, Any]) -> None:
        after = dict(leaves(new))
        self._values = {
            key: (value, after[key])
            for key, value in leaves(old)
            if type(value) is int and value > 0 and _A_SIZE.search(key) and not _NO_SIZE.search(key) and key in after
        }
        self._formulas = {tower: self._enumerate(tower) for tower in (False, True)}
        self.guessed: set[str] = set()
        """Tensors with a size that has conflicting formulas, or that is above 64 and has none."""

    def shape(self, name: str, old: tuple[int, ...]) -> tuple[int, ...]:
        return tuple(self._size(name, axis, size) for axis, size in enumerate(old))

    def _size(self, name: str, axis: int, size: int) -> int:
        formulas = self._formulas[bool(TOWER.search(name))].get(size)
        if size <= 4 or not formulas:
            if size > 64:
                self.guessed.add(name)
            return size
        words = {_WORDS.get(word, word) for word in re.split(r"[._]", name)} - {"weight", "bias", "model", "proj"}
        likely = [keys for part, which, keys in _LIKELY_KEYS if which == axis and part.search(name)]

        def rank(formula: _Formula) -> int:
            key_words = {word for key in formula.keys for word in re.split(r"[._]", key)}
            unlikely = any(part.search(name) and keys.search(" ".join(formula.keys)) for part, keys in _UNLIKELY_KEYS)
            unlikely |= any(not any(map(keys.search, formula.keys)) for keys in likely)
            return formula.cost - bool(words & key_words) + 10 * unlikely

        best = min(map(rank, formulas))
        found = [formula.new for formula in formulas if rank(formula) == best]
        if len(set(found)) > 1:
            self.guessed.add(name)
        return found[0]

    def _enumerate(self, tower: bool) -> dict[int, list[_Formula]]:
        """Return the candidate formulas by their value in the old config."""
        values = {key: pair for key, pair in self._values.items() if tower or not TOWER.search(key)}
        options = [
            _Formula(old, new, 2 + (tower and not TOWER.search(key)), frozenset([key]))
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
        formulas = defaultdict(list)
        for formula in (*simple, *multiples, *fused):
            formulas[formula.old].append(formula)
        return formulas


def _implied_heads(values: dict[str, tuple[int, int]]) -> list[_Formula]:
    options = []
    for key, (hidden, new_hidden) in values.items():
        heads = values.get(key.replace("hidden_size", "num_attention_heads")) if key.endswith("hidden_size") else None
        if heads and hidden % heads[0] == 0:
            options.append(_Formula(hidden // heads[0], new_hidden // heads[1], 3, frozenset(["head_dim"])))
    return options
