"""Run the stand-in cards from a test."""

import json
import os
import pkgutil
import subprocess
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

from difftest.environments import devices
from difftest.registry import PLUGINS, REFERENCE_JOBS, spec
from difftest.runner.process.workers import expose_difftest
from difftest.runner.reference_client import ReferenceClient
from difftest.runner.started_engine import launch_for
from difftest.trace import records

CARDS = ("hopper", "blackwell")


def resolve(python, engine, launches, folder):
    """Return card -> name -> what the engine made of that launch: its `settings`, or a `crash`, and its workarounds."""
    (importable := folder / "importable").mkdir(parents=True)
    expose_difftest(importable, PLUGINS)
    (importable / "card").symlink_to(Path(__file__).parent)
    (folder / "launches.json").write_text(json.dumps(launches, default=records.plain))
    environment = os.environ | {"PYTHONPATH": str(importable), "PYTHONSAFEPATH": "1", "TMPDIR": str(folder)}
    command = [python, "-m", "card.resolve", engine, spec(engine).adapter, folder, *CARDS]
    with (log := folder / "log").open("w") as output:
        status = subprocess.run(command, env=environment, stdout=output, stderr=output, start_new_session=True)
    assert status.returncode == 0, log.read_text()[-6000:]
    return {card: json.loads((folder / f"{card}.json").read_text()) for card in CARDS}


class _Planner(ReferenceClient):
    """A reference that plans in this process, which saves a fork and an import for each case."""

    def call(self, job, /, **arguments):
        function = pkgutil.resolve_name(job if ":" in job else f"{REFERENCE_JOBS}:{job}")
        return function(**json.loads(json.dumps(arguments, default=str)))

    def _check(self, original):
        """Leave the checkpoint's files unchecked. That has no bearing on a launch."""


def launches_of(resources, case):
    """Yield the setup and the launch of each main run of `case` on a machine with a GPU."""
    with patch.object(devices, "gpu_count", lambda env=None: 1):
        reference = _Planner(resources, case, case.dtypes[0])
        reference.prepare()
    for setup in case.candidates:
        launch = launch_for(reference, setup)
        yield from ((setup, replace(launch, dtype=dtype or launch.dtype)) for dtype in case.dtypes)
