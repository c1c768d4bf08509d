"""Write the stand-alone script for a search's finding, and keep it only if running it shows the finding."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

from difftest.bisect.standalone import script, trial
from difftest.bisect.standalone.script import Script
from difftest.case import Case, Setup
from difftest.case.text_file import shown
from difftest.errors import CouldNotTest
from difftest.findings import CRASH_CODES, Code, Finding, Stage
from difftest.runner import Runner
from difftest.runner.model_arguments import ModelArguments
from difftest.runner.process.session import JobFailed
from difftest.runner.reference_client import ReferenceClient
from difftest.trace.plan import PlannedInput

_MEMORY_PER_BYTE = 4
"""The script holds the checkpoint in float32 and in the engine's dtype, and so does the engine if it is on a CPU."""
_LEAST_TIMEOUT_SECONDS = 900
"""A case's `timeout` does not allow for importing the engine."""
_ERROR_CHARACTERS = 60


class NoScript(Exception):
    """The finding has no stand-alone script. The message says why."""


@dataclass(frozen=True)
class Machine:
    facts: dict[str, str]
    """The versions and hardware that a bug report lists."""
    cpu_route: bool


@dataclass(frozen=True)
class Offer:
    script: Script
    output: list[str]
    """What the script printed about the finding, when difftest ran it."""


def machine(runner: Runner, setup: Setup, run_id: str) -> Machine:
    """Describe the setup's interpreter and machine."""
    try:
        with runner.resources.session(setup, runner.resources.log(run_id, f"{setup.name}=environment")) as session:
            return Machine(**session.call("difftest.worker.machine:describe"))
    except (CouldNotTest, JobFailed, OSError) as error:
        raise NoScript(f"the engine's interpreter failed: {error}") from None


def offer(
    runner: Runner,
    case: Case,
    dtype: str | None,
    finding: Finding,
    folder: Path,
    *,
    cpu_route: bool,
    redact: Callable[[Any], Any],
) -> Offer:
    """Write and run the script for the only setup of `case`. Raise `NoScript`, and leave no files, if it fails."""
    (setup,) = case.candidates
    _check(case, finding, folder)
    try:
        reference = runner.reference(case, dtype)
        if reference.plan.task != "generate":
            raise NoScript(f'it compares generated text, and the task is "{reference.plan.task}".')
        planned = _input(reference, finding)
        written = script.write(folder, reference, setup, planned, cpu_route=cpu_route, redact=redact)
        reference.release_gpu()
        log = runner.resources.log(reference.id, f"{setup.name}=standalone")
        runner.resources.progress(f"{reference.id}: {setup.name}: running {script.FILE_NAME}")
        ran = trial.run(written, runner.resources, setup, log, max(case.timeout, _LEAST_TIMEOUT_SECONDS))
        return Offer(written, redact(evidence(ran, finding, log)))
    except BaseException as error:
        script.remove(folder)
        if isinstance(error, CouldNotTest | OSError):
            raise NoScript(str(error)) from None
        raise


def uses_files(case: Case, folder: Path) -> bool:
    """Return whether the case reads the files of an earlier script in `folder`, which must then stay."""
    ours = [(folder / name).resolve() for name in (script.FILE_NAME, script.MODEL_FOLDER, script.PLUGIN_FOLDER)]
    return any(file.resolve().is_relative_to(own) for file in case.files for own in ours)


def _check(case: Case, finding: Finding, folder: Path) -> None:
    (setup,) = case.candidates
    if script.engine_part(setup) is None:
        raise NoScript(f"difftest has none for {setup.engine}.")
    if setup.patch or case.reference.patch:
        raise NoScript("the case has a patch, which only difftest can apply.")
    if case.reload is not None:
        raise NoScript("it does not update a running engine.")
    if case.reference.engine != "hf" or case.reference.model or case.tolerance:
        raise NoScript("it compares only with transformers on the same checkpoint, and without a tolerance.")
    if finding.stage in (Stage.CHECKPOINT, Stage.PROCESSOR, Stage.OUTPUT) or finding.code in (Code.HUNG, Code.KILLED):
        raise NoScript("it sends token ids and compares log-probabilities, which would not show this finding.")
    if case.parallel_of(setup).data > 1:
        raise NoScript("without difftest, data-parallel replicas would listen on every interface.")
    if given := ModelArguments.shared(case).given:
        raise NoScript(f"it could not give {', '.join(given)} to transformers.")
    if uses_files(case, folder):
        raise NoScript("it would replace files that the case reads. Give another --out.")


def _input(reference: ReferenceClient, finding: Finding) -> PlannedInput:
    """Return the input that shows the finding, or else the longest text input."""
    plan = reference.plan
    if plan.adapters:
        raise NoScript("it does not load LoRA adapters. Use repro.yaml.")
    if plan.reference is None:
        raise NoScript("transformers cannot run this checkpoint.")
    size = sum(path.stat().st_size for path in reference.checkpoint.iterdir() if path.is_file())
    if _MEMORY_PER_BYTE * size > psutil.virtual_memory().available:
        raise NoScript("it runs transformers on the CPU, and the model is too large for that. Try --layers.")
    own = [planned for planned in plan.inputs if not planned.derived]
    named = [planned for planned in plan.inputs if planned.name == finding.input] or own
    if not (texts := [planned for planned in named if not planned.media]):
        raise NoScript("it sends only token ids, and the finding needs an image.")
    return max(texts, key=lambda planned: len(planned.ids))


def evidence(ran: trial.Trial, finding: Finding, log: Path) -> list[str]:
    """Return the lines of the script's output that show `finding`. Raise `NoScript` if none do."""
    if finding.code not in CRASH_CODES and ran.outcome == "diverged":
        return ran.result
    # A crash's message starts with the engine's own exception. Its end may have paths and addresses that vary.
    error = finding.message.partition("\n")[0][:_ERROR_CHARACTERS]
    crashed = finding.code in CRASH_CODES and ran.outcome == "engine-failed"
    if crashed and (lines := [line for line in ran.output.splitlines() if error in line]):
        return [script.OUTPUT["loaded"], lines[-1]]
    if ran.outcome == "matched":
        raise NoScript("the finding does not show in the log-probabilities of one request. Use repro.yaml.")
    raise NoScript(f"it did not show the finding when it was run. See {shown(log)}")
