"""List the pairs of model type and engine to hunt in, from transformers and the engines' registries."""

from __future__ import annotations

import difflib
import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from difftest.case import Setup
from difftest.errors import BadUsage, CouldNotTest
from difftest.findings import EngineResult, Verdict
from difftest.hunt.trials import JOBS, ON_ONE_CORE, REFERENCE
from difftest.runner import Runner
from difftest.runner.process.session import JobFailed
from difftest.runner.resources import Resources


@dataclass(frozen=True, kw_only=True)
class Catalogue:
    reference: str
    versions: dict[str, str]
    kinds: dict[str, str]
    """Whether each type is for text or for vision."""
    engines: dict[str, list[str]]
    """The engines that register each type's class."""


def catalogue(setups: Sequence[Setup], wanted: Sequence[str], runner: Runner) -> Catalogue:
    """Return the `wanted` types, or all that some engine registers."""
    resources = runner.resources
    setups = [setup.model_copy(update={"env": ON_ONE_CORE}) for setup in setups]
    for setup in (REFERENCE, *setups):
        resources.warm_up(setup)
    (listed,) = _calls(resources, REFERENCE, f"{JOBS}:model_types")
    types: dict[str, list[str]] = listed["types"]
    for name in (name for name in wanted if name not in types):
        close = difflib.get_close_matches(name.lower(), types, n=1, cutoff=0.5)
        hint = f'Did you mean "{close[0]}"?' if close else 'Give the model_type of a config.json, such as "llama".'
        raise BadUsage(f'transformers {listed["version"]} has no text generator of the type "{name}". {hint}')
    names = sorted({*wanted, *(alias for alias, base in listed["aliases"].items() if base in wanted)} or types)
    versions, registered = {}, {}
    for setup in setups:
        version, registered[setup.engine] = _calls(resources, setup, "version", "architectures")
        versions[setup.engine] = version + _build_mark(resources, setup)
    engines = {name: [engine for engine, known in registered.items() if types[name][1] in known] for name in names}
    return Catalogue(
        reference=f"transformers {listed['version']}",
        versions=versions,
        kinds={name: types[name][0] for name in names},
        engines={name: found for name, found in engines.items() if found or wanted},
    )


def _calls(resources: Resources, setup: Setup, *jobs: str) -> list[Any]:
    log = resources.log("catalogue", setup.name)
    try:
        with resources.session(setup, log) as session:
            return [session.call(job) for job in jobs]
    except JobFailed as failure:
        raise CouldNotTest(f"Cannot list the models of {setup.engine}: {failure.crash.exception} See {log}") from None


def _build_mark(resources: Resources, setup: Setup) -> str:
    """Return a suffix for the version of an engine that is built from source, so that another commit is hunted anew."""
    resources.describe(setup, result := EngineResult(name=setup.name, engine=setup.engine, verdict=Verdict.ERROR))
    if (source := result.source) is None:
        return ""
    return "+" + hashlib.sha256(repr((source.commit, source.dirty, source.edited)).encode()).hexdigest()[:8]
