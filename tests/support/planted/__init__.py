"""Build cases whose setups each apply a patch from this folder, and share one checkpoint and one reference."""

import contextlib
import sys
import time
from pathlib import Path

import psutil
import yaml

INPUTS = [{"name": f"{length} ids", "token_ids": list(range(length, 2 * length))} for length in (70, 20, 12)]
"""One input runs alone and two together, without chunking, so a step of one or two rows is a decode step."""


def setup(engine, patch, **keys):
    """Return a setup that applies `patch`, given as ``FILE:FUNCTION``."""
    file, _, function = patch.partition(":")
    return {"engine": engine, "patch": f"{Path(__file__).with_name(file)}.py:{function}", **keys}


def case_file(folder, setups, model="qwen3", layers=2, **keys):
    tiny = {"tiny": model, "config": {"num_hidden_layers": layers} if layers else {}}
    content = {"model": tiny, "dtype": "float32", "engines": setups, "inputs": INPUTS, "decode_steps": 3}
    content |= {"paths": ["batch"], "effort": "quick", **keys}
    path = folder / f"{folder.name}.yaml"
    path.write_text(yaml.safe_dump(content, sort_keys=False), encoding="utf-8")
    return path


def command(case, out, *flags):
    return [sys.executable, "-m", "difftest", "run", str(case), "--out", str(out), *flags]


def wait_for(condition, seconds):
    deadline = time.monotonic() + seconds
    while not (value := condition()) and time.monotonic() < deadline:
        time.sleep(0.1)
    return value


def is_running(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def writing_to(log):
    """Return an engine's processes, even if they were reparented. They all inherit its log as stderr."""
    found = []
    for process in psutil.process_iter():
        with contextlib.suppress(OSError):
            if Path(f"/proc/{process.pid}/fd/2").readlink() == Path(log):
                found.append(process)
    return found
