"""The baseline: for each checkpoint, run transformers, vLLM and SGLang in turn, each in a fresh process."""

from __future__ import annotations

import json
import os
import shutil
import subprocess
import tempfile
import time
from pathlib import Path

from difftest import environments
from difftest.case import Case, Setup, Tiny
from difftest.engines.sglang import cpu as sglang_cpu
from difftest.engines.vllm import cpu as vllm_cpu
from difftest.registry import PLUGINS
from difftest.runner import Runner
from difftest.runner.process.workers import expose_difftest
from difftest.runner.started_engine import launch_for

_QUIET = {"DO_NOT_TRACK": "1", "GLOO_SOCKET_IFNAME": "lo", "HF_HUB_OFFLINE": "1"}
_VARIABLES = {
    "hf": {},
    "vllm": {"VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1", **vllm_cpu.ENVIRONMENT},
    "sglang": {"SGLANG_HOST_IP": "127.0.0.1", "HOST_IP": "127.0.0.1", **sglang_cpu.ENVIRONMENT},
}
_CPU_PLUGIN_ALONE = PLUGINS | {
    "vllm.general_plugins": {"difftest": f"{vllm_cpu.__name__}:install"},
    "sglang.srt.plugins": {"difftest": f"{sglang_cpu.__name__}:install"},
}


def prepare(cases: list[Case], work: Path) -> list[Path]:
    """Write a job file for each case, with its checkpoint on disk and its inputs as ids. This is not timed."""
    jobs = []
    with Runner(work) as runner:
        for case in cases:
            reference, folder = runner.reference(case, case.dtypes[0]), work / case.name
            tiny = isinstance(case.model, Tiny)
            job = {
                "model": str(shutil.copytree(reference.checkpoint, folder) if tiny else reference.checkpoint),
                "dtype": reference.dtype,
                "length": launch_for(reference, case.reference).max_length,
                # The inputs that difftest adds for the serving paths count only towards difftest's time.
                "requests": [[p.ids, len(p.decode_ids or ()) + 1] for p in reference.plan.inputs if not p.derived],
            }
            jobs.append(work / f"{case.name}.json")
            jobs[-1].write_text(json.dumps(job))
    return jobs


def seconds(jobs: list[Path]) -> dict[str, float]:
    """Return the total time of all jobs, for each of transformers, vLLM and SGLang."""
    return {
        engine: sum(run_script(engine, Path(__file__).with_name("generate.py"), job) for job in jobs)
        for engine in _VARIABLES
    }


def run_script(engine: str, script: Path, job: Path) -> float:
    """Run ``script ENGINE JOB`` in the engine's interpreter, with the CPU plugin and no hooks. Return its time."""
    python = environments.find(Setup(name=engine, engine=engine), consent=lambda question: False, progress=print).python
    log = job.with_suffix(f".{engine}.log")
    with tempfile.TemporaryDirectory() as folder, log.open("wb") as output:
        expose_difftest(Path(folder), _CPU_PLUGIN_ALONE)
        own = {"PYTHONPATH": folder, "SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE": f"file://{folder}/store"}
        started = time.perf_counter()
        ended = subprocess.run(
            [python, "-P", script, engine, job],
            env=os.environ | _QUIET | _VARIABLES[engine] | own,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            start_new_session=True,
            check=False,
        )
        if ended.returncode:
            raise RuntimeError(f"{script.name} failed. See {log}")
        return time.perf_counter() - started
