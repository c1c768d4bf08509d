"""Find prefix renames that turn unexpected tensors into the missing ones."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from difflib import SequenceMatcher

from difftest.checkpoint.matching.compare import Diff, differing_axes
from difftest.checkpoint.matching.stored import Weight
from difftest.checkpoint.patterns import by_pattern, filled, numbers

_MAX_PATTERNS = 150


@dataclass(frozen=True)
class Rename:
    old: str
    new: str
    """Name prefixes, with ``*`` for each number."""
    moved: dict[str, str]
    alternatives: tuple[str, ...]
    """Other new prefixes that fit the same tensors equally well."""


def find_renames(weights: Mapping[str, Weight], diff: Diff) -> list[Rename]:
    """Choose renames greedily, starting with the rule that resolves the most name patterns."""
    left = dict(list(by_pattern(diff.unexpected).items())[:_MAX_PATTERNS])
    wanted = dict(list(by_pattern(diff.missing).items())[:_MAX_PATTERNS])
    rules = {_rule(old, new) for old in left for new in wanted if old.count("*") == new.count("*")}
    renames: list[Rename] = []
    while True:
        reach = {rule: found for rule in sorted(rules) if (found := _reach(rule, left, wanted, weights, diff))}
        if not reach:
            return renames
        rules = set(reach)
        old, new = best = max(reach, key=lambda rule: (len(reach[rule]), SequenceMatcher(None, *rule).ratio()))
        others = tuple(rule[1] for rule in reach if rule != best and reach[rule] == reach[best] and rule[0] == old)
        moved: dict[str, str] = {}
        for starred in reach[best]:
            target = new + starred.removeprefix(old)
            moved |= {name: filled(target, numbers(name)) for name in left.pop(starred)}
            del wanted[target]
        renames.append(Rename(old, new, moved, others))


def _rule(old: str, new: str) -> tuple[str, str]:
    """Return the prefixes that remain of two names once their common trailing components are removed."""
    old_words, new_words = old.split("."), new.split(".")
    end = ""
    while old_words and new_words and old_words[-1] == new_words[-1]:
        old_words.pop()
        new_words.pop()
        end = "."
    return ".".join(old_words) + end * bool(old_words), ".".join(new_words) + end * bool(new_words)


def _reach(
    rule: tuple[str, str],
    left: dict[str, list[str]],
    wanted: dict[str, list[str]],
    weights: Mapping[str, Weight],
    diff: Diff,
) -> list[str]:
    """Return the unexpected patterns that ``rule`` turns into missing ones.

    At least one known shape must agree. The others need not, since they may be a second fault.
    """
    old, new = rule
    reached, verdicts = [], []
    for starred, names in left.items():
        target = new + starred.removeprefix(old)
        if starred.startswith(old) and target in wanted:
            place = diff.missing.get(filled(target, numbers(names[0])))
            if place is not None:
                reached.append(starred)
                if (shape := weights[names[0]].shape) is not None:
                    verdicts.append(not differing_axes(shape, place.shape))
    return reached if any(verdicts) or not verdicts else []
