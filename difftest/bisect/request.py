"""The arguments of `difftest bisect`, checked and resolved into a case and its setups."""

from __future__ import annotations

from dataclasses import dataclass, replace

from difftest.bisect import arguments, releases
from difftest.case import Case, Overrides, Setup, load_targets
from difftest.case.wording import unknown
from difftest.errors import BadUsage

_SEARCHES = ("layers", "args", "versions")


@dataclass(frozen=True, kw_only=True)
class Request:
    target: str
    engine: str | None = None
    over: str = "layers"
    good: str | None = None
    bad: str | None = None
    git_bisect: bool = False
    script: bool = True
    """Whether to write and run the stand-alone script."""

    def check(self) -> None:
        if self.over not in _SEARCHES:
            raise BadUsage(f"--over: {unknown('search', self.over, _SEARCHES)}")
        if self.git_bisect:
            if self.over != "layers" or self.good:
                raise BadUsage("With --git-bisect, git does the searching. Leave out --over and --good.")
        elif self.over == "layers" and (self.good or self.bad):
            raise BadUsage("--good and --bad go with --over args or --over versions.")
        elif self.over == "args" and not (self.good and (self.bad or self.engine)):
            raise BadUsage("--over args needs --good and --bad: the names of two setups of the case.")
        elif self.over == "versions" and not (self.good and self.bad):
            raise BadUsage("--over versions needs --good and --bad: two releases, such as 0.33.0 and 0.35.0.")


@dataclass(frozen=True, kw_only=True)
class Subject:
    """What to search. `good` is set for a search over arguments, and `releases` for one over versions."""

    case: Case
    setup: Setup
    good: Setup | None = None
    releases: tuple[str, str] | None = None


def subject_of(request: Request, overrides: Overrides) -> Subject:
    listed = _one_case(request.target, replace(overrides, args=())).candidates
    if request.over == "args":
        assert request.good is not None
        if request.good == (bad := request.bad or _name(listed, request.engine)):
            raise BadUsage(f'The good and the bad setup are both "{bad}".')
        for flag, name in (("--good", request.good), ("--bad" if request.bad else "--engine", bad)):
            _one_case(request.target, replace(overrides, engines=[name], engines_flag=flag, args=()))
        case = _one_case(request.target, replace(overrides, engines=[request.good, bad]))
        if len(case.candidates) != 2:
            raise BadUsage("--good and --bad each name one setup.")
        good, setup = case.candidates
        if request.engine not in (None, setup.name, setup.engine):
            raise BadUsage(f'--engine is "{request.engine}", and "{setup.name}" is a setup of {setup.engine}.')
        if not (good.command and setup.command):  # their options are known once the engine has parsed them
            arguments.differences(good, setup)
        return Subject(case=case, setup=setup, good=good)
    chosen = replace(overrides, engines=[_name(listed, request.engine)], engines_flag="--engine")
    case = _one_case(request.target, chosen)
    if len(case.candidates) != 1:
        raise BadUsage("--engine names one engine or setup.")
    (setup,) = case.candidates
    if setup.url:
        raise BadUsage(f'difftest cannot see into the server at a "url", so it cannot search {setup.name}.')
    bounds = releases.bounds(request.good or "", request.bad or "") if request.over == "versions" else None
    return Subject(case=case, setup=setup, releases=bounds)


def _one_case(target: str, overrides: Overrides) -> Case:
    cases = load_targets([target] if target else [], overrides)
    if len(cases) > 1:
        raise BadUsage(f"{target} has {len(cases)} cases, and bisect takes one. Name its file.")
    return cases[0]


def _name(listed: tuple[Setup, ...], asked: str | None) -> str:
    """Return the name of the setup to search. An engine's name selects the case's only setup of that engine."""
    if any(setup.name == asked for setup in listed):
        return asked or ""
    fitting = [setup.name for setup in listed if asked is None or setup.engine == asked.lower()]
    if len(fitting) > 1:
        raise BadUsage(f"Say which to search with --engine: {', '.join(fitting)}.")
    return fitting[0] if fitting else asked or ""
