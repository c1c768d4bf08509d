"""Quick checks that the machine can run an engine. They import no engine, and work before it is installed."""

import os
from dataclasses import replace

from difftest.case import Setup
from difftest.environments import devices
from difftest.environments.checks import compilers, driver, space
from difftest.environments.checks.result import Check
from difftest.environments.checks.survey import survey
from difftest.errors import CouldNotTest
from difftest.registry import DEFAULT_ENGINES, ENGINES, spec

__all__ = ["Check", "broken_driver", "for_gpu", "require"]

_SWITCH = "DIFFTEST_MACHINE_CHECKS"


def for_gpu(setup: Setup) -> list[Check]:
    """Check the driver, and with an NVIDIA GPU also CUDA and the compilers."""
    if devices.driver_failure(setup.env) or not devices.uses_nvidia(setup.env):
        return [driver.without_nvidia(setup.env)]
    if setup.engine not in ENGINES:  # nothing is known about what it needs
        return []
    found = survey(setup)
    checks = [driver.cuda(found, setup.engine, {**os.environ, **setup.env})]
    if found.torch_cuda and setup.engine in DEFAULT_ENGINES:
        checks += compilers.compilers(found, setup.engine)
    own = [replace(check, engine=setup.engine) for check in checks]
    return [driver.driver(found), *own] if found.torch_cuda else own


def broken_driver(setup: Setup) -> str | None:
    """Return the problem and its fix if the driver is broken, so that the number of GPUs is not known."""
    if _is_exempt(setup) or not devices.driver_failure(setup.env):
        return None
    check = driver.without_nvidia(setup.env)
    return f"{check.detail} {check.fix}"


def require(setup: Setup, ranks: int = 1) -> None:
    """Raise `CouldNotTest`, with each problem and its fix, if the machine cannot run the setup."""
    if _is_exempt(setup):
        return
    checks = for_gpu(setup)
    if setup.engine in DEFAULT_ENGINES:
        needed = ranks > 1 and (setup.engine == "vllm" or devices.gpu_count(setup.env) > 0)
        checks.append(space.shared_memory(needed_by_ranks=needed))
    if failed := [f"{check.detail} {check.fix}" for check in checks if check.status == "failed"]:
        heading = f"This machine cannot run {spec(setup.engine).distribution}."
        more = f'"difftest doctor" makes every check, and {_SWITCH}=0 skips them.'
        raise CouldNotTest("\n".join([heading, *failed, more]))


def _is_exempt(setup: Setup) -> bool:
    """Return whether the checks are off, or the engine is a server that is running already."""
    return os.environ.get(_SWITCH) == "0" or bool(setup.url)
