"""Ask an interpreter whether it has an engine, without importing the engine."""

import os
import re
import subprocess
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from difftest.errors import CouldNotTest

# A checkout on PYTHONPATH, or a build published under another name, has the module and not the distribution.
# A plain folder of that name, in the current directory or as a namespace package, is not the engine.
_QUERY_SCRIPT = """
import sys
sys.path = [entry for entry in sys.path if entry]
from importlib import metadata, util
try:
    version = metadata.version(sys.argv[1])
except metadata.PackageNotFoundError:
    spec = util.find_spec(sys.argv[1].replace("-", "_").replace(".", "_"))
    version = "unknown" if spec and spec.origin else ""
print("\\nversion=%s" % version)
"""


@dataclass(frozen=True)
class Interpreter:
    python: Path  # never resolved: following a virtual environment's link would leave that environment
    origin: str  # how it was chosen, for messages


def activated(python: Path, env: Mapping[str, str]) -> dict[str, str]:
    """Return `env` with the interpreter's folder on PATH, where the engines look for tools such as ninja.

    A folder that is there already keeps its place: moving /usr/bin up would change which compiler is used.
    """
    folders = (env.get("PATH") or os.defpath).split(os.pathsep)
    own = [] if python.parent in map(Path, folders) else [str(python.parent)]
    return {**env, "PATH": os.pathsep.join([*own, *folders])}


@cache
def installed_version(python: Path, distribution: str, pythonpath: str) -> str | None:
    """Return the distribution's version, or None if it is absent. Raise CouldNotTest if `python` does not work."""
    if not python.exists():
        raise CouldNotTest(f"{python} does not exist")
    if python.is_dir():
        raise CouldNotTest(f"{python} is a folder, not an interpreter such as {python / 'bin' / 'python'}")
    try:
        answer = subprocess.run(
            [python, "-c", _QUERY_SCRIPT, distribution],
            env={**os.environ, "PYTHONPATH": pythonpath},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            errors="replace",
            timeout=120,
            check=False,
        )
    except OSError as error:
        raise CouldNotTest(f"{python} does not start ({error.strerror})") from error
    except subprocess.TimeoutExpired as error:
        raise CouldNotTest(f"{python} did not answer in {error.timeout:.0f} s") from error
    found = re.search(r"^version=(.*)$", answer.stdout, re.MULTILINE)
    if not found:
        stderr_lines = answer.stderr.strip().splitlines() or [f"exit code {answer.returncode}"]
        raise CouldNotTest(f"{python} is not a working Python interpreter ({stderr_lines[-1]})")
    return found[1] or None
