"""Measure an engine's capture against the reference. Each input is measured by itself (see `together`).

An input is replayed with the engine's values injected at every point (see `injection`). The noise pass runs first, in
the engine's dtype, and spills each point's value to disk. The float32 pass then computes two errors for each row: the
engine's distance from float32, and the noise pass's distance, which is what rounding alone causes. The noise pass also
quantises wherever the engine does (see `quantised`). Otherwise a float32 engine needs none. Passes without injection
give the end-to-end figures (see `agreement`).

Nothing is judged here: the judge applies the thresholds to the resulting `Replay`.
"""

from __future__ import annotations

from collections.abc import Collection
from functools import partial
from pathlib import Path

from safetensors.torch import load_file

from difftest.reference import draft_paths, gains, processed, screening, together
from difftest.reference.captured import CapturedInput
from difftest.reference.measurement import Measurement
from difftest.reference.model import ReferenceModel
from difftest.reference.pooling.outputs import Outputs
from difftest.reference.quantised import QuantisedKernels
from difftest.reference.series import Observer, Recorder
from difftest.reference.step_files import CapturedSteps
from difftest.trace.capture import Capture
from difftest.trace.plan import Plan, PlannedInput
from difftest.trace.pooling import OUTPUT
from difftest.trace.replay import Replay, recomputed_from

_BASELINE_INPUTS = 8
"""How many of the case's inputs show screening the usual end-to-end error."""


def measure(
    reference: ReferenceModel, plan: Plan, capture: Capture, released: Collection[str], observer: Observer | None = None
) -> Replay:
    """Replay the case's inputs, and those of the stress workload that screening selects.

    A ``point|side`` in `released` is compared, but its value is not injected.
    """
    steps = CapturedSteps(capture)
    quantised = QuantisedKernels(reference.request.checkpoint, plan, capture.aligned())
    replay = Replay(gaps=list(steps.gaps), notes=quantised.notes(), wrong_scales=quantised.wrong_scales())
    own = [planned for planned in plan.inputs if not planned.group]
    captures = {planned.name: CapturedInput(steps, planned, plan.inputs) for planned in plan.inputs}
    lengths: dict[str, int] = {}
    for planned in plan.inputs:
        # The variants of an image input would only repeat that the engine gave it other ids.
        repeats_fault = planned.media and planned.group and any(p.media and not lengths.get(p.name, 1) for p in own)
        lengths[planned.name] = 0 if repeats_fault else usable_length(planned, captures[planned.name], replay)
    selected = _screen(reference, plan, captures, lengths, capture.folder)
    indices = {planned.name: index for index, planned in enumerate(plan.inputs)}
    replay.screened = [p.name for p in plan.inputs if lengths[p.name] and p.group and p.name not in selected]

    outputs = Outputs(reference, plan) if plan.pooling else None

    def measured(planned: PlannedInput) -> Replay:
        part = Replay(incomplete={name: why for name, why in replay.incomplete.items() if name == planned.name})
        recorder = Recorder(plan=plan, planned=planned, replay=part, quantised=quantised or None, observer=observer)
        captured, media = captures[planned.name], capture.media_file(indices[planned.name])
        if media.exists() and planned.name in replay.fed:
            encoded = processed.compare(reference, captured, load_file(media), recorder)
        else:
            encoded = reference.processor_outputs(planned)
        measurement = Measurement(reference, captured, encoded, recorder)
        if outputs and (pooled := capture.pooled_file(indices[planned.name])).exists():
            measurement.pooled = partial(outputs.compare, planned, load_file(pooled)[OUTPUT])
        if (length := lengths[planned.name]) and planned.name not in replay.screened:
            with reference.adapter(planned.adapter):
                measurement.run(length, set(released), capture.folder)
        return part

    inputs = [planned for planned in plan.inputs if planned.media or planned.name not in replay.screened]
    dtypes, passes = ("float32", plan.dtype), _passes(plan, bool(quantised))
    for part in together.each(reference, plan, measured, inputs, dtypes=dtypes, doing="replaying", passes=passes):
        _merge(replay, part)
    paths = {id(path.planned): path for path in draft_paths.rejected(plan, captures, lengths, replay)}

    def measured_drafts(planned: PlannedInput) -> Replay:
        part, captured = Replay(), paths[id(planned)].captured(steps, plan)
        stateless = draft_paths.without_states(plan)
        recorder = Recorder(plan=stateless, planned=planned, replay=part, quantised=quantised or None)
        measurement = Measurement(reference, captured, reference.processor_outputs(planned), recorder)
        with reference.adapter(planned.adapter):
            measurement.run(len(planned.all_ids), set(released), capture.folder)
        return part

    if drafted := [path.planned for path in paths.values()]:
        parts = together.each(reference, plan, measured_drafts, drafted, dtypes=dtypes, doing="replaying drafts")
        for path, part in zip(paths.values(), parts, strict=True):
            draft_paths.merge(replay, part, path)
    gains.raise_low_noise(replay.series)
    if capture.crash() is not None:
        replay.silent.clear()  # the crash explains the missing tensors
    return replay


def _passes(plan: Plan, quantised: bool) -> int:
    """Estimate the forward passes that one input needs. Recurrent states take one more for each step."""
    steps = 1 + max(len(planned.decode_ids or ()) for planned in plan.inputs) if plan.has_state else 0
    return (2 + steps) * (1 if plan.dtype == "float32" and not quantised else 2)


def _merge(replay: Replay, part: Replay) -> None:
    """Add the results of one input to `replay`."""
    for name, found in vars(part).items():
        if isinstance(found, list):
            getattr(replay, name).extend(found)
        elif found:
            getattr(replay, name).update(found)


def _screen(
    reference: ReferenceModel, plan: Plan, captures: dict[str, CapturedInput], lengths: dict[str, int], folder: Path
) -> list[str]:
    """Return the inputs of the stress workload that are to be replayed."""
    ran = [planned for planned in plan.inputs if lengths[planned.name]]
    stress, own = [planned for planned in ran if planned.group], [planned for planned in ran if not planned.group]
    if not (stress and plan.stress):
        return []
    if plan.stress.selected is not None:
        return plan.stress.selected

    def errors_of(planned: PlannedInput) -> tuple[str, screening.Errors]:
        name = planned.name
        return name, screening.errors_of(reference, plan, planned, captures[name], lengths[name], folder)

    # End to end, another resampler gives a larger error than many faults do.
    inputs = [*[planned for planned in own if not planned.audio][:_BASELINE_INPUTS], *stress]
    errors = dict(together.each(reference, plan, errors_of, inputs, dtypes=["float32"], doing="screening"))
    return screening.select(plan, errors, {name for name in errors if recomputed_from(captures[name].steps)})


def usable_length(planned: PlannedInput, captured: CapturedInput, replay: Replay) -> int:
    """Return the number of positions that the engine ran on the planned ids.

    Also record the input's ids and steps in `replay`, and the reason if some positions are unusable. An input with
    media is usable only if its entire prompt is.
    """
    wanted, fed = planned.all_ids, captured.fed
    replay.fed[planned.name], replay.steps[planned.name] = fed, captured.steps
    if captured.ranks:
        replay.ran_on[planned.name] = captured.ranks
    agreeing = (token in (expected, -1) for token, expected in zip(fed, wanted, strict=False))
    length = next((position for position, agrees in enumerate(agreeing) if not agrees), min(len(fed), len(wanted)))
    if captured.wrong_hit:
        replay.wrong_hits[planned.name] = captured.skipped
        return 0
    if planned.abort_after is not None and length == len(fed):
        return length
    if length < min(len(fed), len(wanted)):
        reason = f"the engine's model was fed other ids from position {length} on"
    else:
        reason = f"the engine ran only {length} of its {len(wanted)} positions"
    if length < len(wanted):
        replay.incomplete[planned.name] = reason
    return 0 if planned.media and length < len(planned.ids) else length
