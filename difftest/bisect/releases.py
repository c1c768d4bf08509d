"""The search over releases: find the first that shows a finding. Each runs in a managed environment."""

from __future__ import annotations

import re
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

from packaging.version import InvalidVersion, Version

from difftest import registry
from difftest.bisect.answer import Outcome, Releases
from difftest.bisect.runs import Runs, Target, describe
from difftest.case import Setup
from difftest.environments.recipe import NEWEST_PYTHON
from difftest.environments.uv_process import Uv
from difftest.errors import BadUsage, CouldNotTest
from difftest.findings import Verdict


def bounds(good: str, bad: str) -> tuple[str, str]:
    """Check that `good` and `bad` are versions in the right order, and return them normalised."""
    try:
        first, last = Version(good), Version(bad)
    except InvalidVersion as error:
        raise BadUsage(f"--good and --bad take releases here, such as 0.34.0. {error}.") from None
    if first >= last:
        raise BadUsage(f"--good {first} must be older than --bad {last}.")
    return str(first), str(last)


def at(setup: Setup, version: str) -> Setup:
    return setup.model_copy(update={"version": version, "python": None})


def search(runs: Runs, setup: Setup, good: str, bad: str, log: Path) -> tuple[Setup, Releases | None]:
    """Return the setup at the first known bad release, and the outcomes (None if `bad` matches or is untestable)."""
    bad_result = runs.run(at(setup, bad), f"{setup.engine} {bad}")
    if bad_result.first_divergence is None:
        return at(setup, bad), None
    good_result = runs.run(at(setup, good), f"{setup.engine} {good}")
    if good_result.verdict is Verdict.ERROR:
        raise CouldNotTest(f"The good release, {good}, could not be tested. {good_result.reason}")
    target = Target.of(bad_result, good_result)
    if target is None:
        raise BadUsage(f"{setup.engine} {good} is not good: like {bad}, it {describe(good_result)}. Try an older one.")
    versions = [good, *between(setup.engine, good, bad, log), bad]
    outcomes: dict[str, Outcome] = {good: target.outcome(good_result), bad: "bad"}

    def test(version: str) -> Outcome:
        outcomes[version] = target.outcome(runs.run(at(setup, version), f"{setup.engine} {version}"))
        return outcomes[version]

    found = first_bad(versions, test)
    in_order = {version: outcomes[version] for version in versions if version in outcomes}
    return at(setup, found[-1]), Releases(good=good, bad=bad, outcomes=in_order, first_bad=found)


def first_bad(versions: list[str], test: Callable[[str], Outcome]) -> list[str]:
    """Return the candidates for the first bad release. The first of `versions` must not be bad, and the last must be.

    A release that refuses the model is not bad, but says nothing about earlier ones, so the binary search skips it.
    """
    low, high, set_aside = 0, len(versions) - 1, dict[int, Outcome]()
    while untested := [index for index in range(low + 1, high) if index not in set_aside]:
        index = untested[len(untested) // 2]
        outcome = test(versions[index])
        if outcome == "good":
            low = index
        elif outcome == "bad":
            high = index
        else:
            set_aside[index] = outcome
    return [versions[index] for index in range(low + 1, high + 1) if set_aside.get(index) != "refused"]


def between(engine: str, good: str, bad: str, log: Path) -> list[str]:
    """Return the releases strictly between `good` and `bad`, oldest first.

    uv cannot list releases, so its resolver is asked repeatedly for the next older one. This respects the package index
    that uv is configured to use.
    """
    distribution, uv = registry.spec(engine).distribution, Uv(f"the releases of {engine}", log, lambda line: None)
    python = "{}.{}".format(*min(sys.version_info[:2], NEWEST_PYTHON))
    options = ["--python", sys.executable, "--python-version", python, "--no-deps", "--no-header", "--no-annotate"]
    found: list[str] = []
    with tempfile.TemporaryDirectory(prefix="difftest-") as folder:
        requirements = Path(folder, "wanted.txt")
        while True:
            requirements.write_text(f"{distribution}>={good},<{found[0] if found else bad}\n", encoding="utf-8")
            pinned = re.search(r"==(\S+)", uv.run("pip", "compile", *options, "--only-binary=:all:", str(requirements)))
            if pinned is None or Version(pinned[1]) <= Version(good):
                return found
            found.insert(0, pinned[1])
