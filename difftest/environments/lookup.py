"""Choose the interpreter for a setup."""

import os
import shutil
import sys
from collections.abc import Callable
from pathlib import Path

from difftest import registry
from difftest.case import Setup
from difftest.environments import catalogue, devices, store
from difftest.environments.install import install
from difftest.environments.interpreter import Interpreter, installed_version
from difftest.environments.recipe import Recipe, recipe_for
from difftest.environments.source_build import source_build
from difftest.errors import CouldNotTest, DifftestError

_MANAGED = "difftest's cache"


def find(setup: Setup, *, consent: Callable[[str], bool], progress: Callable[[str], None]) -> Interpreter:
    """Return the setup's interpreter, installing only if `consent(question)` is true. Raise CouldNotTest otherwise."""
    if interpreter := installed(setup):
        return interpreter
    return Interpreter(install(recipe_of(setup), consent=consent, progress=progress).python, _MANAGED)


def installed(setup: Setup) -> Interpreter | None:
    """Return the setup's interpreter, or None if it is yet to be installed."""
    if named := _named(setup):
        _check(named, setup)
        return named
    if running := _running(setup):
        return running
    environment = store.finished(recipe_of(setup).name)
    return Interpreter(environment.python, _MANAGED) if environment else None


def available(setup: Setup) -> bool:
    """Return whether `find` needs no install.

    A broken interpreter that the user named counts as available, so that it is reported as an error, not left out.
    """
    try:
        if _named(setup) or _running(setup):
            return True
        if not (setup.version or setup.packages or catalogue.default_version(setup.engine)):
            return False
        return store.finished(recipe_of(setup).name) is not None
    except DifftestError:
        return True


def recipe_of(setup: Setup) -> Recipe:
    return recipe_for(setup.engine, setup.version, setup.packages, gpu=devices.gpu_count(setup.env) > 0)


def _named(setup: Setup) -> Interpreter | None:
    """Return the interpreter that the user named, in the setup or in an environment variable."""
    if setup.python:
        return Interpreter(_locate(str(setup.python)), f'the "python" of {setup.name}')
    variable = catalogue.variable(setup.engine)
    if os.environ.get(variable) and not (setup.version or setup.packages):
        return Interpreter(_locate(os.environ[variable]), variable)
    return None


def _locate(command: str) -> Path:
    return Path(shutil.which(command) or os.path.expanduser(command)).absolute()  # noqa: PTH111 (Path's raises on ~nobody)


def _running(setup: Setup) -> Interpreter | None:
    """Return the running interpreter if it has the engine. For a setup's `version`, it must be that release as is."""
    running = Interpreter(Path(sys.executable), "the running interpreter")
    if setup.packages or not (version := version_in(running, setup)):
        return None
    if not setup.version:
        return running
    distribution = registry.spec(setup.engine).distribution
    return running if version == setup.version and not source_build(running.python, distribution, setup.env) else None


def version_in(interpreter: Interpreter, setup: Setup) -> str | None:
    distribution = registry.spec(setup.engine).distribution
    return installed_version(interpreter.python, distribution, {**os.environ, **setup.env}.get("PYTHONPATH", ""))


def _check(interpreter: Interpreter, setup: Setup) -> None:
    distribution = registry.spec(setup.engine).distribution
    fix = f"Point {interpreter.origin} at a Python that has {distribution}, or remove it."
    try:
        version = version_in(interpreter, setup)
    except CouldNotTest as error:
        raise CouldNotTest(f"{error}. {fix}") from error
    if not version:
        raise CouldNotTest(f"{interpreter.python} does not have {distribution}. {fix}")
