"""Make the doctor's checks in order, and leave out those that an earlier failure makes pointless."""

import platform
import shutil
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from difftest import environments
from difftest.case import Setup
from difftest.case.wording import unknown
from difftest.doctor import trials
from difftest.doctor.diagnosis import Diagnosis
from difftest.environments import checks, devices, lookup
from difftest.environments.checks import Check, space
from difftest.environments.checks.result import Status
from difftest.environments.checks.survey import numbers, survey
from difftest.environments.install import check_disk
from difftest.errors import BadUsage, CouldNotTest
from difftest.registry import DEFAULT_ENGINES, spec
from difftest.report.listener import Listener
from difftest.report.secrets import Secrets
from difftest.runner import Runner, RunOptions

_REFERENCE = Setup(name="reference", engine="hf")


def examine(named: Sequence[str], options: RunOptions, listener: Listener) -> Diagnosis:
    """Check the machine and the `named` engines. With no names, an engine that is not installed is only a warning."""
    for name in (name for name in named if name not in DEFAULT_ENGINES):
        raise BadUsage(f"--engines: {unknown('engine', name, DEFAULT_ENGINES)}")
    setups = [Setup(name=name, engine=name) for name in dict.fromkeys(named or DEFAULT_ENGINES)]
    diagnosis = Diagnosis()
    diagnosis.add(Check("system", "ok", f"{platform.platform()}, {devices.free_memory() / 2**30:.0f} GiB free memory."))
    missing = [setup for setup in setups if not environments.available(setup)]
    optional = missing if not (named or options.install or missing == setups) else []
    ready = [setup for setup in (_REFERENCE, *setups) if diagnosis.add(*_for_gpu(setup, setup in optional))]
    usable = diagnosis.add(space.shared_memory(needed_by_ranks=False), space.disk())
    if options.require_gpu and not devices.gpu_count():
        fix = "Check CUDA_VISIBLE_DEVICES, and give a container --gpus all."
        usable = diagnosis.add(Check("GPU", "failed", "--require-gpu is set, and no GPU is visible.", fix))
    installing = options.install and usable and _REFERENCE in ready
    found = [_find(one, installing and one in ready, one in optional, listener) for one in (_REFERENCE, *setups)]
    diagnosis.add(*found)
    ready = [setup for setup in ready if any(check.engine == setup.engine and check.status == "ok" for check in found)]
    # A new install is checked again, now that its own torch is known.
    ready = [setup for setup in ready if diagnosis.add(*_for_gpu(setup))]
    if usable and _REFERENCE in ready and len(ready) > 1:
        _try(ready[1:], options, listener, diagnosis)
    return diagnosis


def _for_gpu(setup: Setup, optional: bool = False) -> list[Check]:
    """Return the setup's quick checks. What stands in the way of an `optional` engine is only a warning."""
    try:
        lookup.installed(setup)
    except CouldNotTest:
        return []  # `_find` reports an interpreter that does not work
    try:
        found = checks.for_gpu(setup)
    except CouldNotTest as error:
        return [Check("driver", "failed", str(error))]
    if optional:
        found = [replace(one, status="warning") if one.engine and one.status == "failed" else one for one in found]
    if devices.gpu_count() or devices.driver_failure({}):
        return found
    compiler = Check("compiler", "ok", "The CPU route needs one only for SGLang's n-gram speculation.")
    return [*found, Check("CUDA", "ok", "The CPU route needs none."), compiler]


def _find(setup: Setup, install: bool, optional: bool, listener: Listener) -> Check:
    name = spec(setup.engine).distribution
    try:
        if not (install or environments.available(setup)):
            return _not_installed(setup, optional)
        interpreter = environments.find(setup, consent=lambda question: install, progress=listener.progress)
        version = lookup.version_in(interpreter, setup)
    except CouldNotTest as error:
        return Check("installed", "failed", str(error), engine=setup.engine)
    return Check("installed", "ok", f"{name} {version}, from {interpreter.origin}.", engine=setup.engine)


def _not_installed(setup: Setup, optional: bool) -> Check:
    recipe = lookup.recipe_of(setup)
    fix = f'Pass --install, or run "difftest engines install {setup.engine}". It takes about {recipe.gigabytes} GB.'
    try:
        check_disk(recipe)
    except CouldNotTest as error:
        fix = str(error)
    status: Status = "warning" if optional else "failed"
    return Check("installed", status, f"{recipe.distribution} is not installed.", fix, setup.engine)


def _try(setups: Sequence[Setup], options: RunOptions, listener: Listener, diagnosis: Diagnosis) -> None:
    folder = Path(tempfile.mkdtemp(prefix="difftest-doctor-"))
    try:
        with Runner(folder, options, progress=listener.progress) as runner:
            try_engines(runner, setups, folder, diagnosis)
    except CouldNotTest as error:
        diagnosis.add(Check("clean case", "failed", str(error)))
    finally:
        if all(check.status != "failed" for check in diagnosis.checks):
            shutil.rmtree(folder, ignore_errors=True)
        else:
            Secrets([]).redact_logs(folder)
            diagnosis.logs = str(folder / "logs")


def try_engines(runner: Runner, setups: Sequence[Setup], folder: Path, diagnosis: Diagnosis) -> None:
    """Import the reference and each engine, then run both tiny cases on each engine that could be imported."""
    runner.resources.progress("importing the engines")
    for setup in (_REFERENCE, *setups):
        runner.resources.warm_up(setup)
    if not diagnosis.add(trials.imports(runner, _REFERENCE)):
        return
    imported = [setup for setup in setups if diagnosis.add(trials.imports(runner, setup))]
    case = trials.tiny_case(folder, _dtype())
    for setup in imported:
        trials.run_both(runner, case, setup.engine, diagnosis)


def _dtype() -> str:
    """Return the dtype that models are served in here. GPUs before Ampere have no bfloat16."""
    gpus = survey(_REFERENCE).gpus if devices.uses_nvidia({}) else ()
    return "float16" if any(numbers(gpu.capability) < (8, 0) for gpu in gpus) else "bfloat16"
