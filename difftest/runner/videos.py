"""Ask a started engine which frames it takes from each video, and plan those inputs on the same frames."""

from __future__ import annotations

import json
from dataclasses import replace
from pathlib import Path

from difftest.case import Setup
from difftest.errors import CouldNotTest
from difftest.findings import Gap, Stage
from difftest.runner.reference_client import ReferenceClient
from difftest.runner.started_engine import StartedEngine
from difftest.trace import records
from difftest.trace.plan import Plan, PlannedInput
from difftest.trace.video import EngineFrames, Frames, Sampled

_ENCODE = "difftest.reference.video_jobs:encode"
_SAMPLING_KEYS = ("fps", "num_frames", "nframes", "min_frames", "max_frames", "do_sample_frames")
_SAMPLING_ARGUMENTS = ("media_io_kwargs", "mm_processor_kwargs", "mm_process_config")


def with_engine_frames(reference: ReferenceClient, setup: Setup, engine: StartedEngine, plan: Plan) -> Plan:
    """Return the plan with the engine's frames. A default video that the engine does not take becomes a gap."""
    if not any(planned.videos for planned in plan.inputs):
        return plan
    records.write(file := Path(engine.root, "frames-plan.json"), plan)
    answers = records.build(dict[str, EngineFrames], engine.call("video_frames", plan=file) or {})
    asked_for = reference.case.inputs is not None or "video" in (reference.case.modalities or ())
    inputs, gaps, changed = [], [], []
    for planned in plan.inputs:
        if (answer := answers.get(planned.name)) is None:
            inputs.append(planned)
        elif answer.frames:
            framed = _with_frames(planned, answer.frames, _set_by(setup))
            if [video.used for video in framed.frames] == [video.used for video in planned.frames]:
                inputs.append(framed)
            elif plan.peer is None:
                inputs.append(framed)
                changed.append(planned.name)
            else:
                gaps.append(f'Input "{planned.name}" was left out: the two engines take other frames from its video.')
        elif not asked_for:
            gaps.append(f"No video was tested. {_refusal(setup, answer)}")
        elif answer.failure:
            raise CouldNotTest(f'Input "{planned.name}": {_refusal(setup, answer)}')
        else:
            inputs.append(planned)
            gaps.append(f'Input "{planned.name}": difftest could not see which frames the engine takes.')
    listed = [Gap(stage=Stage.PROCESSOR, reason=reason) for reason in gaps]
    plan = replace(plan, inputs=inputs, gaps=[*plan.gaps, *listed])
    if changed:
        records.write(file, plan)
        reference.call(_ENCODE, folder=reference.scratch, plan=file, names=changed)
        plan = records.read(file, Plan)
        engine.renew_timeout()
    return plan


def adopt_frames(reference: ReferenceClient, setup: Setup, engine: StartedEngine) -> None:
    """Put the engine's frames in the case's own plan, for jobs that all run on this engine or are compared with it."""
    if (plan := with_engine_frames(reference, setup, engine, reference.plan)) is not reference.plan:
        reference.plan = plan
        records.write(reference.plan_file, plan)


def _with_frames(planned: PlannedInput, frames: list[Frames], set_by: str | None) -> PlannedInput:
    def given(video: Sampled, theirs: Frames) -> Sampled:
        used = [min(max(index, 0), video.reference.total - 1) for index in theirs.indices]
        return replace(video, used=used or video.used, engine=theirs, set_by=set_by)

    return replace(planned, frames=[*map(given, planned.frames, frames)])


def _set_by(setup: Setup) -> str | None:
    """Return the argument with which the case sets the engine's frame sampling."""
    for name in _SAMPLING_ARGUMENTS:
        text = value if isinstance(value := setup.args.get(name), str) else json.dumps(value, default=str)
        if any(f'"{key}"' in text for key in _SAMPLING_KEYS):
            return name
    return None


def _refusal(setup: Setup, answer: EngineFrames) -> str:
    if answer.failure is None:
        return f"{setup.engine} decodes no video for this model."
    return f"{setup.engine} could not decode a video for this model: {answer.failure}"
