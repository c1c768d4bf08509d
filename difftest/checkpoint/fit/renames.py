"""The renames that would turn left-over tensors into missing ones."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from difflib import SequenceMatcher

from difftest.checkpoint.fit.compare import Fit, differing_axes
from difftest.checkpoint.fit.stored import Stored
from difftest.checkpoint.patterns import by_pattern, filled, numbers

_MOST_PATTERNS = 150


@dataclass(frozen=True)
class Rename:
    old: str
    new: str
    """The starts of names, with ``*`` for each number."""
    moved: dict[str, str]
    rivals: tuple[str, ...]
    """Other starts that fit the same tensors just as well."""


def find_renames(weights: Mapping[str, Stored], fit: Fit) -> list[Rename]:
    """Greedily, the rule that mends the most first."""
    left = dict(list(by_pattern(fit.unexpected).items())[:_MOST_PATTERNS])
    wanted = dict(list(by_pattern(fit.missing).items())[:_MOST_PATTERNS])
    rules = {_rule(old, new) for old in left for new in wanted if old.count("*") == new.count("*")}
    renames: list[Rename] = []
    while True:
        reach = {rule: found for rule in sorted(rules) if (found := _reach(rule, left, wanted, weights, fit))}
        if not reach:
            return renames
        rules = set(reach)
        old, new = best = max(reach, key=lambda rule: (len(reach[rule]), SequenceMatcher(None, *rule).ratio()))
        rivals = tuple(rule[1] for rule in reach if rule != best and reach[rule] == reach[best] and rule[0] == old)
        moved: dict[str, str] = {}
        for starred in reach[best]:
            target = new + starred.removeprefix(old)
            moved |= {name: filled(target, numbers(name)) for name in left.pop(starred)}
            del wanted[target]
        renames.append(Rename(old, new, moved, rivals))


def _rule(old: str, new: str) -> tuple[str, str]:
    """What is left of two names without the words that they end with in common."""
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
    weights: Mapping[str, Stored],
    fit: Fit,
) -> list[str]:
    """The left-over patterns that ``rule`` mends. Some shape must agree: the others may be a second fault."""
    old, new = rule
    reached, verdicts = [], []
    for starred, names in left.items():
        target = new + starred.removeprefix(old)
        if starred.startswith(old) and target in wanted:
            place = fit.missing.get(filled(target, numbers(names[0])))
            if place is not None:
                reached.append(starred)
                if (shape := weights[names[0]].shape) is not None:
                    verdicts.append(not differing_axes(shape, place.shape))
    return reached if any(verdicts) or not verdicts else []
