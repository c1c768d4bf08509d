"""Find out what an engine's processes will have for running on a GPU, even before the engine is installed."""

import json
import os
import re
import subprocess
import sys
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

from difftest.case import Setup
from difftest.environments import catalogue, lookup
from difftest.environments.interpreter import activated
from difftest.errors import CouldNotTest

_SCRIPT = Path(__file__).with_name("survey_script.py")


@dataclass(frozen=True)
class Gpu:
    name: str
    capability: str
    memory: int


@dataclass(frozen=True, kw_only=True)
class Survey:
    """Each program is given by its version, or None if it is missing or does not run."""

    driver_error: str | None = None
    driver_cuda: str | None = None
    """The newest CUDA that the driver supports."""
    gpus: tuple[Gpu, ...] = ()
    torch_cuda: str | None
    """The CUDA that torch is built for. None if it is built for another device."""
    python: str
    headers: bool
    c: str | None
    cxx: str | None
    ninja: str | None
    toolkit: str | None
    """The folder of the system's CUDA toolkit, whose compiler is `nvcc`."""
    nvcc: str | None
    wheel_nvcc: str | None
    cubins: bool
    """Whether FlashInfer's precompiled kernels are installed."""


UNKNOWN = "unknown"


def numbers(version: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", version)))


def survey(setup: Setup) -> Survey:
    """Survey the setup's interpreter. For one that is yet to be installed, take its packages from the pins."""
    env = {**os.environ, **setup.env}
    env.pop("PYTEST_CURRENT_TEST", None)  # or each of pytest's cases would be surveyed anew
    if interpreter := lookup.installed(setup):
        return _ask(interpreter.python, tuple(activated(interpreter.python, env).items()))
    recipe = lookup.recipe_of(setup)
    pins = dict(pin.split()[0].split("==") for pin in catalogue.pins(setup.engine, gpu=True))
    cuda = ".".join(pins["cuda-toolkit"].split(".")[:2]) if recipe.is_default and "cuda-toolkit" in pins else UNKNOWN
    base = _ask(Path(sys.executable), tuple(env.items()))
    return replace(base, torch_cuda=cuda, ninja=UNKNOWN, wheel_nvcc=cuda, cubins=False)


@cache
def _ask(python: Path, env: tuple[tuple[str, str], ...]) -> Survey:
    command = [str(python), "-c", _SCRIPT.read_text(encoding="utf-8")]
    try:
        answer = subprocess.run(
            command, env=dict(env), stdin=subprocess.DEVNULL, capture_output=True, errors="replace", timeout=180
        )
    except subprocess.TimeoutExpired as error:
        raise CouldNotTest(
            f"NVIDIA's driver did not answer in {error.timeout:.0f} s. Look for Xid errors in dmesg, or reboot."
        ) from None
    if not (found := re.search(r"^survey=(.*)$", answer.stdout, re.MULTILINE)):
        reason = (answer.stderr.strip().splitlines() or [f"exit code {answer.returncode}"])[-1]
        raise CouldNotTest(f"{python} failed while it asked for the driver and the compilers ({reason}).")
    facts = json.loads(found[1])
    return Survey(**facts | {"gpus": tuple(Gpu(**gpu) for gpu in facts.get("gpus", ()))})
