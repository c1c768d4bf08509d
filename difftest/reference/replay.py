"""Measure an engine's capture against the reference. Each input is measured by itself (see `together`).

An input is replayed with the engine's values injected at every point (see `injection`). The noise pass runs first, in
the engine's dtype, and spills each point's value to disk. The float32 pass then computes two errors for each row: the
engine's distance from float32, and the noise pass's distance, which is what rounding alone causes. The noise pass also
quantises wherever the engine does (see `quantised`). Otherwise a float32 engine needs none. Passes without injection
give the end-to-end figures (see `agreement`).

Nothing is judged here: the judge applies the thresholds to the resulting `Replay`.
"""

from __future__ import annotations

from collections.abc import Callable, Collection
from functools import partial
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file

from difftest.findings import Gap, Stage
from difftest.observe.steps import dtype_name
from difftest.reference import (
    agreement,
    cache_layouts,
    draft_paths,
    gains,
    patch_order,
    positions,
    resizing,
    screening,
    tables,
    together,
    waveforms,
)
from difftest.reference.agreement import StandalonePass
from difftest.reference.captured import FROM_PREFIX_CACHE, CapturedInput, Rows
from difftest.reference.conventions import constant_factor, norms, overall_error, peak_error, ratio
from difftest.reference.disk import Spill
from difftest.reference.injection import Injection, Visit
from difftest.reference.model import ReferenceModel
from difftest.reference.passes import Pass, PassRunner
from difftest.reference.pooling.outputs import Compared, Outputs
from difftest.reference.quantised import QuantisedKernels, unchanged
from difftest.reference.routing import as_mask, compare_choices, logit_noise
from difftest.reference.step_files import CapturedSteps
from difftest.reference.tables import Lazy, Table, narrowed, packed, picked
from difftest.reference.ties import TiedTokens
from difftest.trace import keys
from difftest.trace.capture import Capture
from difftest.trace.plan import Plan, PlannedInput
from difftest.trace.pooling import OUTPUT
from difftest.trace.replay import Agreement, Mismatch, Replay, Series, Side, recomputed_from

_LAST = 1 << 30
"""A `Series.order` that sorts after every point."""
_BASELINE_INPUTS = 8
"""How many of the case's inputs show screening the usual end-to-end error."""
_CACHE_KINDS: tuple[Side, ...] = ("key", "value", "latent", "conv", "state", "cross-key", "cross-value")
_LOGITS: dict[Side, str] = {"logits": keys.ALL_LOGITS, "sampled": keys.SAMPLED_LOGITS}

Observer = Callable[[Series, Rows, Table], None]
"""A callback that receives each series, with the engine's and the reference's rows that it was measured from."""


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
        measurement = _Measurement(reference, plan, planned, captures[planned.name], part)
        measurement.observer, measurement.quantised = observer, quantised or None
        if (media := capture.media_file(indices[planned.name])).exists() and planned.name in replay.fed:
            measurement.media(load_file(media))
        if outputs and (pooled := capture.pooled_file(indices[planned.name])).exists():
            measurement.pooled = partial(outputs.compare, planned, load_file(pooled)[OUTPUT])
        if (length := lengths[planned.name]) and planned.name not in replay.screened:
            with reference.adapter(planned.adapter):
                measurement.model(length, set(released), capture.folder)
        return part

    inputs = [planned for planned in plan.inputs if planned.media or planned.name not in replay.screened]
    dtypes, passes = ("float32", plan.dtype), _passes(plan, bool(quantised))
    for part in together.each(reference, plan, measured, inputs, dtypes=dtypes, doing="replaying", passes=passes):
        _merge(replay, part)
    paths = {id(path.planned): path for path in draft_paths.rejected(plan, captures, lengths, replay)}

    def measured_drafts(planned: PlannedInput) -> Replay:
        part, captured = Replay(), paths[id(planned)].captured(steps, plan)
        measurement = _Measurement(reference, draft_paths.without_states(plan), planned, captured, part)
        measurement.quantised = quantised or None
        with reference.adapter(planned.adapter):
            measurement.model(len(planned.all_ids), set(released), capture.folder)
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


class _Measurement:
    """The measurement of one input, which adds its results to a `Replay`."""

    def __init__(
        self, reference: ReferenceModel, plan: Plan, planned: PlannedInput, captured: CapturedInput, replay: Replay
    ) -> None:
        self._reference, self._plan, self._planned, self._captured = reference, plan, planned, captured
        self._replay = replay
        self.observer: Observer | None = None
        self.quantised: QuantisedKernels | None = None
        self.pooled: Callable[..., Compared] | None = None
        """`Outputs.compare`, given the input and the engine's output."""
        self._ties = TiedTokens(plan, captured)
        self._encoded = reference.processor_outputs(planned)

    def media(self, tensors: dict[str, torch.Tensor]) -> None:
        """Compare the tensors from the engine's processor, such as pixel values, with the reference's."""
        encode: waveforms.Encode = partial(self._reference.processor_outputs, self._planned)
        if self._planned.audio:
            heard, encode = waveforms.follow(self._planned, tensors, self._reference.frontend.processor, encode)
            self._replay.waveforms.append(heard)
            self._encoded = encode()
        resize = resizing.recognise(tensors, self._encoded, encode)
        self._encoded = resize.encoded
        if resize.in_float:
            self._replay.notes.append("The engine resizes images in floating point, so the replay did too.")
        if resize.other_filter:
            self._replay.other_filter.append(self._planned.name)
        if "pixel_values" in self._encoded and not any(name.startswith("pixel_values") for name in tensors):
            reason = "The engine's pixel_values could not be read. Only the input of its vision tower was compared."
            self._replay.gaps.append(Gap(stage=Stage.PROCESSOR, reason=reason))
        if self._planned.videos:
            self._follow_positions(tensors)
        for name, engine in tensors.items():
            ours = self._encoded.get(name)
            if not torch.is_tensor(ours) or ours.shape == self._encoded["input_ids"].shape:
                continue
            if ours.is_floating_point() and not engine.is_floating_point():
                self._replay.notes.append(f"The engine normalises {name} later, so they are compared in the tower.")
            elif ours.numel() != engine.numel():
                self._mismatch(name, "media", None, f"{engine.numel()} values", f"{ours.numel()}, as {[*ours.shape]}")
            else:
                zero = torch.zeros(1, dtype=torch.long)
                self._add(name, "media", -1, None, Rows(engine[None], zero, zero), ours.reshape(1, -1), None)

    def _follow_positions(self, tensors: dict[str, torch.Tensor]) -> None:
        planned, model = self._planned, self._reference.model("float32")
        if planned.name in self._replay.incomplete:
            return
        if found := positions.compare(model, planned.all_ids, self._encoded, self._captured, tensors):
            self._replay.positions[planned.name] = found[0]
            self._encoded = self._encoded | {"position_ids": found[1]}

    def model(self, length: int, released: set[str], folder: Path) -> None:
        """Replay the first `length` positions, and compare the activations, caches, logits and routing.

        Tensors that a later pass needs are spilled to a file in `folder`.
        """
        plan, planned, replay = self._plan, self._planned, self._replay
        injection = Injection(plan.points, self._captured, released)
        spill, logits = Spill(folder), self._engine_logits(length)
        wanted = torch.cat([torch.arange(0), *(rows.positions for _, rows in logits)]).unique()
        wanted = torch.arange(length) if plan.pooling else wanted
        ids, prompt = planned.all_ids[:length], len(planned.ids)
        passes = PassRunner(plan, ids, prompt, self._encoded, self._captured, injection, spill, wanted)
        quantised, run_alone = self.quantised, partial(agreement.run_alone, self._reference, plan, planned, length)
        has_noise = plan.dtype != "float32" or quantised is not None
        # The engines of a case share these passes, so they start from the reference's own samples and positions.
        own = self._reference.processor_outputs(planned) if planned.audio or planned.videos else self._encoded
        alone = [run_alone("float32", own, wanted, folder)]
        if has_noise and planned.effort == "quick":
            alone.append(run_alone(plan.dtype, own, wanted, folder, quantised))
        if scale := injection.find_stream_scale(alone[0].blocks):
            replay.notes.append(f"The engine keeps its residual stream scaled by {scale:.2g}, which its norms undo.")
        rounded: dict[tuple[str, str, int], Lazy] = {}
        drift: dict[str, float] = {}

        def keep(visit: Visit) -> None:
            rounded[visit.point.name, visit.side, visit.call] = spill.keep(visit.reference)

        def compare(visit: Visit) -> None:
            point, engine = visit.point, visit.engine
            noise: Table | None = rounded.pop((point.name, visit.side, visit.call), None)
            rerouted = None if keys.join(point.name, visit.side) in released else self._ties.closest(visit)
            if rerouted is not None and noise is not None:
                noise = noise[:] + (rerouted - visit.reference)
            reference = visit.reference if rerouted is None else rerouted
            series = self._add(point.name, visit.side, visit.order, point.layer, engine, reference, noise)
            series.dtype, series.rank = dtype_name(visit), visit.rank
            if visit.side == "out" and point.name in alone[0].blocks and series.key not in released:
                drift[point.name] = overall_error(engine.values, picked(alone[0].blocks[point.name], engine.positions))

        start, around = len(replay.series), quantised.over if quantised else unchanged
        noise_pass = passes.run(self._reference.model(plan.dtype), keep, around) if has_noise else None
        exact = passes.run(self._reference.model("float32"), compare, self._ties.watching)
        # Where a vision tower tensor has leftover values, its rows were paired wrongly, and injecting them corrupted
        # the reference. The replay is repeated without injecting those tensors.
        corrupted = {keys.join(point, side) for point, side in exact.leftovers}
        if not corrupted <= released:
            del replay.series[start:]
            self.model(length, released | corrupted, folder)
            return
        replay.series[start:] = [series for series in replay.series[start:] if series.key not in corrupted]
        for (point, side), shapes in (injection.shape_mismatches | exact.leftovers).items():
            self._mismatch(point, side, None, *shapes)
        replay.silent |= injection.silent
        replay.notes += [patch_order.NOTE] * (injection.patch_rows is not None)
        self._caches(exact, noise_pass, injection.order)
        if self.pooled is not None and length == prompt:
            self._pooled(self.pooled(exact.logits[:], noise_pass and noise_pass.logits[:], alone[0].logits[:]))
        compared = self._logits(logits, exact, noise_pass)
        # Screening selects the worst inputs, which would skew the end-to-end figures.
        compared = compared if planned.effort == "quick" else None
        overall = None if compared is None else agreement.measure(planned, compared, alone[0], alone[-1])
        self._routings(length, exact, noise_pass, overall, alone)
        if overall is not None:
            overall.drift = drift
            replay.agreements.append(overall)

    def _engine_logits(self, length: int) -> list[tuple[Side, Rows[Lazy]]]:
        """Return the logits that this request computed, [rows, vocabulary], for each side and rank that has any."""
        found = [(side, rows) for side, key in _LOGITS.items() for rows in self._captured.stored(key, range(length))]
        return [(side, own) for side, rows in found if len((own := rows.computed(length)).values)]

    def _logits(self, logits: list[tuple[Side, Rows[Lazy]]], exact: Pass, noise_pass: Pass | None) -> Rows | None:
        """Compare the logits, and return the engine's compared rows and columns for the end-to-end figures."""
        compared: Rows[Table] | None = None
        tokens, ours = self._plan.tokens, exact.logits.shape[1]
        for side, full in logits:
            # Past the tokenizer's last id an engine may pad the vocabulary, cut it or mask it.
            width = min(full.values.shape[1], ours)
            if width < min(ours, tokens or ours):
                self._mismatch(self._plan.head, side, None, str(width), str(ours))
            if tokens and tokens < width and _masks(full.values, slice(tokens, width)):
                width = tokens
            rows = Rows(narrowed(full.values, width), full.positions, full.steps)
            reference = narrowed(picked(exact.logits, rows.positions), width)
            noise = None if noise_pass is None else narrowed(picked(noise_pass.logits, rows.positions), width)
            self._add(self._plan.head, side, _LAST, None, rows, reference, noise)
            compared = compared or rows
            sampled = torch.isin(compared.positions, rows.positions)
            if side == "sampled" and (int(sampled.sum()), compared.values.shape[1]) == rows.values.shape:
                # The sampler's logits take precedence, because they determine what a user gets.
                values = tables.replaced(compared.values, sampled, rows.values)
                compared = Rows(values, compared.positions, compared.steps)
        return compared

    def _pooled(self, compared: Compared) -> None:
        engine, reference, length = compared.engine, compared.reference, len(self._planned.ids)
        self._replay.pooled.append(compared.record)
        if engine.shape != reference.shape:
            self._mismatch(self._plan.head, "pooled", None, str([*engine.shape]), str([*reference.shape]))
            return
        steps = torch.full((len(engine),), len(self._captured.steps) - 1)
        rows = Rows(engine, torch.arange(length - len(engine), length), steps)
        self._add(self._plan.head, "pooled", _LAST, None, rows, reference, compared.rounded)

    def _caches(self, exact: Pass, noise_pass: Pass | None, order: dict[str, int]) -> None:
        """Compare each rank's cache with the reference's, converted to that rank's layout."""
        if exact.cannot_decode:
            reason = f"The reference cannot decode: {exact.cannot_decode}"
            self._replay.gaps.append(Gap(stage=Stage.CACHE, reason=reason))
        for layer, kind in ((int(layer), kind) for layer in self._plan.cache_shapes for kind in _CACHE_KINDS):
            if not (ranks := self._captured.cache(layer, kind)):
                continue
            point = self._plan.cache_point(layer, kind) or ""
            known = exact.positions(layer, kind) & (noise_pass or exact).positions(layer, kind)
            for rank, rows in enumerate(ranks):
                rows = rows.where(torch.tensor([position in known for position in rows.positions.tolist()]))
                if not len(rows.values):
                    continue
                reference = exact.cached(layer, kind, rows.positions)
                rotary = exact.rows[layer, "value"].shape[-1] if kind == "latent" else reference.shape[-1]
                arrange = cache_layouts.find_layout(kind, rows.values, reference, rank, len(ranks), rotary)
                if arrange is None:
                    self._mismatch(point, kind, layer, str([*rows.values.shape[1:]]), str([*reference.shape[1:]]))
                    continue
                noise = None if noise_pass is None else arrange(noise_pass.cached(layer, kind, rows.positions))
                reached = order.get(keys.join(point, "out"), _LAST)
                series = self._add(point, kind, reached, layer, rows, arrange(reference), noise)
                series.rank = rank if len(ranks) > 1 else None

    def _routings(
        self, length: int, exact: Pass, noise_pass: Pass | None, overall: Agreement | None, alone: list[StandalonePass]
    ) -> None:
        """Compare each router's choice of experts, and add the end-to-end counts of flips to `overall`."""
        for point, choice in exact.choices.items():
            expert_ids = self._captured.rows(keys.join(point, keys.EXPERTS, 0))
            ranks = [as_mask(rows.computed(length), choice.chosen.shape[1]) for rows in expert_ids]
            if ran := ranks or [rows.computed(length) for rows in self._captured.stored(keys.join(point, "in", 0))]:
                rounded = (noise_pass or exact).choices.get(point, choice)
                self._replay.routings.append(compare_choices(self._planned.name, point, ran[0], ranks, choice, rounded))
                self._replay.routings[-1].compared_ties = self._ties.compared.pop(point, [])
                if self.quantised and self.quantised.rounds_router(point, choice.logits.shape[1]):
                    self._replay.routings[-1].noise = packed(logit_noise(choice, rounded)[ran[0].positions])
            if ranks and overall is not None:
                agreement.count_flips(overall, point, ranks[0], alone[0], alone[-1])

    def _add(
        self,
        point: str,
        side: Side,
        order: int,
        layer: int | None,
        engine: Rows,
        reference: Table,
        rounded: Table | None,
    ) -> Series:
        """Build the series for one tensor, add it to the replay unless it is empty, and return it.

        `reference` comes from the float32 pass and `rounded` from the noise pass. Both have the rows of `engine`. Rows
        from the prefix cache are left out.
        """
        # A row in which the reference is not finite cannot be compared.
        measured = norms(engine.values, reference)
        finite = measured[:, 1] < np.inf
        if not finite.all():
            self._replay.incomplete.setdefault(self._planned.name, f"the reference gives NaN or infinity at {point}")
        keep = (engine.steps.numpy() != FROM_PREFIX_CACHE) & finite
        error = ratio(measured)[keep]
        noise = np.zeros_like(error)
        if rounded is not None and rounded.shape == reference.shape:
            noise = np.fmax(ratio(norms(rounded, reference))[keep], 0)  # fmax turns NaN into 0
        suspect = len(error) and _median(error) > max(2 * _median(noise), 1e-5)
        series = Series(
            input=self._planned.name,
            point=point,
            side=side,
            order=order,
            layer=layer,
            dtype=dtype_name(engine.values),
            positions=packed(engine.positions.numpy()[keep]),
            steps=packed(engine.steps.numpy()[keep]),
            error=packed(error),
            noise=packed(noise),
            factor=constant_factor(engine.values, reference) if suspect else None,
        )
        epsilon = torch.finfo(getattr(torch, self._plan.dtype)).eps
        if self.quantised and rounded is not None and len(noise) and np.square(noise).mean() > epsilon**2:
            found = gains.gains(engine.values, reference, rounded, _median(noise))
            series.gain, series.gain_noise = (packed(gain[keep]) for gain in found)
        if side in ("logits", "sampled"):
            series.peak = packed(peak_error(engine.values, reference).numpy()[keep])
            series.peak_noise = packed(noise if rounded is None else peak_error(rounded, reference).numpy()[keep])
        if series.error:
            self._replay.series.append(series)
            if self.observer is not None:
                self.observer(series, engine, reference)
        return series

    def _mismatch(self, point: str, side: Side, layer: int | None, engine: str, reference: str) -> None:
        self._replay.mismatches.append(
            Mismatch(input=self._planned.name, point=point, side=side, layer=layer, engine=engine, reference=reference)
        )


def _median(values: np.ndarray) -> float:
    return float(torch.from_numpy(values).median())


def _masks(logits: Table, ids: slice) -> bool:
    """Return whether any row has -inf among `ids`."""
    return bool(tables.by_row(lambda rows: rows[:, ids].isneginf().any(1), logits).any())
