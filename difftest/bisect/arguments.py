"""The search over arguments: find a minimal set of differences between two setups that causes a finding."""

from __future__ import annotations

import json
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, NamedTuple, TypeVar

from difftest.bisect.answer import Arguments
from difftest.bisect.runs import Runs, Target, describe
from difftest.case import Setup
from difftest.errors import BadUsage, CouldNotTest
from difftest.findings import Verdict

T = TypeVar("T")


class Difference(NamedTuple):
    section: str
    key: str

    def describe(self, bad: Setup) -> str:
        values = getattr(bad, self.section)
        value = f" = {json.dumps(values[self.key], default=str)}" if self.key in values else " unset"
        return f"{self.section}.{self.key}{value}"


def differences(good: Setup, bad: Setup) -> list[Difference]:
    """Return the keys of `args` and `env` in which the setups differ. Raise if none does, or if anything else does."""
    for key in ("engine", "python", "version", "packages", "patch", "url", "command"):
        if getattr(good, key) != getattr(bad, key) and not (key == "command" and good.command and bad.command):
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
    """Return the good setup with the `chosen` differences taken from the bad one."""
    update: dict[str, Any] = {"name": bad.name}
    for section in ("args", "env"):
        keys = {key for where, key in chosen if where == section}
        kept = {key: value for key, value in getattr(good, section).items() if key not in keys}
        update[section] = kept | {key: value for key, value in getattr(bad, section).items() if key in keys}
    if good.command and bad.command:
        server_only = (*(good.command.server_only or ()), *(bad.command.server_only or ()))
        update["command"] = good.command.model_copy(update={"server_only": server_only})
    return good.model_copy(update=update)


def search(runs: Runs, good: Setup, bad: Setup) -> tuple[Setup, Arguments | None]:
    """Return the minimal bad setup and its differences, or `bad` and None if `bad` has no divergence."""
    every = differences(good, bad)
    bad_result = runs.run(bad, f'The bad setup, "{bad.name}"')
    if bad_result.first_divergence is None:
        return bad, None
    good_result = runs.run(good, f'The good setup, "{good.name}"')
    if good_result.verdict is Verdict.ERROR:
        raise CouldNotTest(f'The good setup, "{good.name}", could not be tested. {good_result.reason}')
    if (target := Target.of(bad_result, good_result)) is None:
        raise BadUsage(f'"{good.name}" is not good: like "{bad.name}", it {describe(good_result)}.')

    @cache
    def shows(chosen: tuple[Difference, ...]) -> bool:
        asked = "With " + ", ".join(difference.describe(bad) for difference in chosen)
        return target.outcome(runs.run(applied(good, bad, chosen), asked)) == "bad"

    cause = minimise(tuple(every), shows)
    return applied(good, bad, cause), Arguments(
        good=good.name,
        bad=bad.name,
        differences=[difference.describe(bad) for difference in every],
        cause=[difference.describe(bad) for difference in cause],
    )


def minimise(items: tuple[T, ...], shows: Callable[[tuple[T, ...]], bool]) -> tuple[T, ...]:
    """Return a subset of `items` that shows the finding, and from which no single item can be dropped.

    This is delta debugging. It assumes that the full set shows the finding.
    """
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
