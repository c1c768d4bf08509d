"""The search over releases: the first that shows a finding, each in an environment that difftest manages."""

from __future__ import annotations

import re
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

from packaging.version import InvalidVersion, Version

from difftest import registry
from difftest.bisect.answer import Outcome, Releases
from difftest.bisect.runs import Runs, Wanted, in_words
from difftest.case import Setup
from difftest.environments.recipe import NEWEST_PYTHON
from difftest.environments.uv_process import Uv
from difftest.errors import BadUsage, CouldNotTest
from difftest.findings import Verdict


def bounds(good: str, bad: str) -> tuple[str, str]:
    try:
        first, last = Version(good), Version(bad)
    except InvalidVersion as error:
        raise BadUsage(f"--good and --bad take releases here, such as 0.34.0. {error}.") from None
    if first >= last:
        raise BadUsage(f"--good {first} must be older than --bad {last}.")
    return str(first), str(last)


def at(setup: Setup, version: str) -> Setup:
    return setup.model_copy(update={"version": version, "python": None})


def search(trials: Runs, setup: Setup, good: str, bad: str, log: Path) -> tuple[Setup, Releases | None]:
    """The set-up at the first release that is known to be bad. With None, `bad` matches or cannot be tested."""
    of_bad = trials.run(at(setup, bad), f"{setup.engine} {bad}")
    if of_bad.first_divergence is None:
        return at(setup, bad), None
    of_good = trials.run(at(setup, good), f"{setup.engine} {good}")
    if of_good.verdict is Verdict.ERROR:
        raise CouldNotTest(f"The good release, {good}, could not be tested. {of_good.reason}")
    wanted = Wanted.of(of_bad, of_good)
    if wanted is None:
        raise BadUsage(f"{setup.engine} {good} is not good: like {bad}, it {in_words(of_good)}. Try an older one.")
    versions = [good, *between(setup.engine, good, bad, log), bad]
    outcomes: dict[str, Outcome] = {good: wanted.outcome(of_good), bad: "bad"}

    def test(version: str) -> Outcome:
        outcomes[version] = wanted.outcome(trials.run(at(setup, version), f"{setup.engine} {version}"))
        return outcomes[version]

    found = first_bad(versions, test)
    in_order = {version: outcomes[version] for version in versions if version in outcomes}
    return at(setup, found[-1]), Releases(good=good, bad=bad, outcomes=in_order, first_bad=found)


def first_bad(versions: list[str], test: Callable[[str], Outcome]) -> list[str]:
    """The releases among which the first bad one is. The first of `versions` is not bad, and the last is.

    One that refuses the model is not bad itself, but says nothing of those before it, so the search steps around it.
    """
    low, high, aside = 0, len(versions) - 1, dict[int, Outcome]()
    while untested := [index for index in range(low + 1, high) if index not in aside]:
        index = untested[len(untested) // 2]
        outcome = test(versions[index])
        if outcome == "good":
            low = index
        elif outcome == "bad":
            high = index
        else:
            aside[index] = outcome
    return [versions[index] for index in range(low + 1, high + 1) if aside.get(index) != "refused"]


def between(engine: str, good: str, bad: str, log: Path) -> list[str]:
    """uv lists no releases, so its resolver is asked for the newest below each in turn. That honours its index."""
    distribution, uv = registry.spec(engine).distribution, Uv(f"the releases of {engine}", log, lambda line: None)
    python = "{}.{}".format(*min(sys.version_info[:2], NEWEST_PYTHON))
    options = ["--python", sys.executable, "--python-version", python, "--no-deps", "--no-header", "--no-annotate"]
    found: list[str] = []
    with tempfile.TemporaryDirectory(prefix="difftest-") as folder:
        wanted = Path(folder, "wanted.txt")
        while True:
            wanted.write_text(f"{distribution}>={good},<{found[0] if found else bad}\n", encoding="utf-8")
            pinned = re.search(r"==(\S+)", uv.run("pip", "compile", *options, "--only-binary=:all:", str(wanted)))
            if pinned is None or Version(pinned[1]) <= Version(good):
                return found
            found.insert(0, pinned[1])
