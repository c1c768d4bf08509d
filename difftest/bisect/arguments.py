"""The search over arguments: the fewest differences between two set-ups that bring a finding about."""

from __future__ import annotations

import json
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, NamedTuple, TypeVar

from difftest.bisect.answer import Arguments
from difftest.bisect.runs import Runs, Wanted, in_words
from difftest.case import Setup
from difftest.errors import BadUsage, CouldNotTest
from difftest.findings import Verdict

T = TypeVar("T")


class Difference(NamedTuple):
    section: str
    key: str

    def in_words(self, bad: Setup) -> str:
        values = getattr(bad, self.section)
        value = f" = {json.dumps(values[self.key], default=str)}" if self.key in values else " unset"
        return f"{self.section}.{self.key}{value}"


def differences(good: Setup, bad: Setup) -> list[Difference]:
    for key in ("engine", "python", "version", "packages", "patch"):
        if getattr(good, key) != getattr(bad, key):
            raise BadUsage(f'"{good.name}" and "{bad.name}" differ in "{key}". They may differ only in args and env.')
    found = []
    for section in ("args", "env"):
        ours, theirs = getattr(good, section), getattr(bad, section)
        changed = [key for key in ours | theirs if key not in ours or key not in theirs or ours[key] != theirs[key]]
        found += [Difference(section, key) for key in changed]
    if not found:
        raise BadUsage(f'"{good.name}" and "{bad.name}" have the same args and env, so there is nothing to search.')
    return found


def applied(good: Setup, bad: Setup, chosen: Sequence[Difference]) -> Setup:
    """The good set-up, with these differences taken from the bad one."""
    update: dict[str, Any] = {"name": bad.name}
    for section in ("args", "env"):
        keys = {key for where, key in chosen if where == section}
        kept = {key: value for key, value in getattr(good, section).items() if key not in keys}
        update[section] = kept | {key: value for key, value in getattr(bad, section).items() if key in keys}
    return good.model_copy(update=update)


def search(trials: Runs, good: Setup, bad: Setup) -> tuple[Setup, Arguments | None]:
    """The smallest bad set-up. With None, `bad` matches."""
    every = differences(good, bad)
    of_bad = trials.run(bad, f'The bad set-up, "{bad.name}"')
    if of_bad.first_divergence is None:
        return bad, None
    of_good = trials.run(good, f'The good set-up, "{good.name}"')
    if of_good.verdict is Verdict.ERROR:
        raise CouldNotTest(f'The good set-up, "{good.name}", could not be tested. {of_good.reason}')
    if (wanted := Wanted.of(of_bad, of_good)) is None:
        raise BadUsage(f'"{good.name}" is not good: like "{bad.name}", it {in_words(of_good)}.')

    @cache
    def shows(chosen: tuple[Difference, ...]) -> bool:
        asked = "With " + ", ".join(difference.in_words(bad) for difference in chosen)
        return wanted.outcome(trials.run(applied(good, bad, chosen), asked)) == "bad"

    cause = minimise(tuple(every), shows)
    return applied(good, bad, cause), Arguments(
        good=good.name,
        bad=bad.name,
        differences=[difference.in_words(bad) for difference in every],
        cause=[difference.in_words(bad) for difference in cause],
    )


def minimise(items: tuple[T, ...], shows: Callable[[tuple[T, ...]], bool]) -> tuple[T, ...]:
    """Delta debugging: a subset that shows it, and does not without any one of its items. All of `items` show it."""
    pieces = 2
    while len(items) > 1:
        bounds = [(len(items) * index // pieces, len(items) * (index + 1) // pieces) for index in range(pieces)]
        if alone := next(filter(shows, (items[start:end] for start, end in bounds)), None):
            items, pieces = alone, 2
        elif rest := next(filter(shows, (items[:start] + items[end:] for start, end in bounds)), None):
            items, pieces = rest, max(2, pieces - 1)
        elif pieces < len(items):
            pieces = min(len(items), 2 * pieces)
        else:
            break
    return items
