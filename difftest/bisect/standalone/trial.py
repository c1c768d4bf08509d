"""Run the stand-alone script as its reader would: in a new process, in the engine's environment, without the hooks."""

from __future__ import annotations

import contextlib
import os
import signal
import subprocess
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from difftest.bisect.standalone.script import FILE_NAME, OUTPUT, PLUGIN_FOLDER, Script, engine_part
from difftest.case import Setup
from difftest.environments import devices
from difftest.environments.interpreter import activated
from difftest.runner.resources import Resources
from difftest.worker.environment import OFFLINE

Outcome = Literal["diverged", "matched", "engine-failed", "failed"]


@dataclass(frozen=True, kw_only=True)
class Trial:
    outcome: Outcome
    """``engine-failed`` means that the script stopped after transformers had loaded the model."""
    result: list[str]
    """The script's own lines at the end of its output."""
    output: str


def run(script: Script, resources: Resources, setup: Setup, log: Path, timeout: float) -> Trial:
    part = engine_part(setup)
    assert part is not None
    log.parent.mkdir(parents=True, exist_ok=True)
    with resources.scratch.folder() as scratch, devices.hold_gpus(setup.env, resources.progress):
        env = {**os.environ, **OFFLINE, **part.offline_environment(scratch), **setup.env, "TMPDIR": str(scratch)}
        paths = [str(script.folder.absolute() / PLUGIN_FOLDER) if script.has_plugin else "", env.get("PYTHONPATH")]
        env |= {"PYTHONPATH": os.pathsep.join(filter(None, paths)), "PYTHONSAFEPATH": "1"}
        python = resources.python(setup)
        code = _exit_code([python, script.folder.absolute() / FILE_NAME], activated(python, env), log, timeout)
    output = log.read_text(encoding="utf-8", errors="replace")
    lines = output.splitlines()

    def find(marker: str) -> int | None:
        return next((number for number, line in enumerate(lines) if line.startswith(OUTPUT[marker])), None)

    outcomes: tuple[tuple[Outcome, int], ...] = (("diverged", 1), ("matched", 0))
    for outcome, expected in outcomes:
        if code == expected and (start := find("heading")) is not None and (end := find(outcome)) is not None:
            return Trial(outcome=outcome, result=lines[start : end + 1], output=output)
    in_engine = code is not None and OUTPUT["loaded"] in output
    return Trial(outcome="engine-failed" if in_engine else "failed", result=[], output=output)


def _exit_code(command: list[Path], env: dict[str, str], log: Path, timeout: float) -> int | None:
    """Run the command, and end every process that it leaves. Return None if it ran out of time."""
    with log.open("wb") as output:
        # In its own session, because an engine that fails may signal its whole process group.
        process = subprocess.Popen(
            command, env=env, stdin=subprocess.DEVNULL, stdout=output, stderr=output, start_new_session=True
        )
    try:
        return process.wait(timeout)
    except subprocess.TimeoutExpired:
        return None
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
