"""Measure an engine's capture against the reference, one input at a time."""

from __future__ import annotations

from collections.abc import Collection
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file

from difftest.findings import Gap, Stage
from difftest.observe.steps import dtype_name
from difftest.reference import agreement, cache_layouts, tables
from difftest.reference.captured import FROM_PREFIX_CACHE, CapturedInput, Rows
from difftest.reference.conventions import constant_factor, norms, overall_error, peak_error, ratio
from difftest.reference.disk import Spill
from difftest.reference.injection import Injection, Visit
from difftest.reference.model import ReferenceModel
from difftest.reference.passes import Pass, Passes
from difftest.reference.routing import as_mask, compare_choices
from difftest.reference.step_files import CapturedSteps
from difftest.reference.tables import Lazy, Table, narrowed, packed, picked
from difftest.trace import keys
from difftest.trace.capture import Capture
from difftest.trace.plan import Plan, PlannedInput
from difftest.trace.replay import Agreement, Mismatch, Replay, Series, Side

_LAST = 1 << 30
_CACHE_KINDS: tuple[Side, ...] = ("key", "value", "latent", "conv", "state")
_LOGITS: dict[Side, str] = {"logits": keys.ALL_LOGITS, "sampled": keys.SAMPLED_LOGITS}


def measure(reference: ReferenceModel, plan: Plan, capture: Capture, released: Collection[str]) -> Replay:
    steps = CapturedSteps(capture)
    replay = Replay(gaps=list(steps.gaps))
    for index, planned in enumerate(plan.inputs):
        captured = CapturedInput(steps, planned, plan.inputs)
        measurement = _Measurement(reference, plan, planned, captured, replay)
        if (media := capture.media_file(index)).exists():
            measurement.media(load_file(media))
        if length := usable_length(planned, captured, replay):
            measurement.model(length, set(released), capture.folder)
    if capture.crash() is not None:
        replay.silent.clear()  # the engine never got that far
    return replay


def usable_length(planned: PlannedInput, captured: CapturedInput, replay: Replay) -> int:
    """How many positions the engine ran on the planned ids. Notes why, if that is not all of them."""
    wanted, fed = planned.all_ids, captured.fed
    replay.fed[planned.name], replay.steps[planned.name] = fed, captured.steps
    agreeing = (token in (expected, -1) for token, expected in zip(fed, wanted, strict=False))
    length = next((position for position, agrees in enumerate(agreeing) if not agrees), min(len(fed), len(wanted)))
    if captured.skipped and captured.prefix_source is None:
        length, reason = 0, "the engine took its start from a prefix cache that no other input filled alone"
    elif length < min(len(fed), len(wanted)):
        reason = f"the engine's model was fed other ids from position {length} on"
    else:
        reason = f"the engine ran only {length} of its {len(wanted)} positions"
    if length < len(wanted):
        replay.incomplete[planned.name] = reason
    return 0 if planned.media and length < len(planned.ids) else length


class _Measurement:
    def __init__(
        self, reference: ReferenceModel, plan: Plan, planned: PlannedInput, captured: CapturedInput, replay: Replay
    ) -> None:
        self._reference, self._plan, self._planned, self._captured = reference, plan, planned, captured
        self._replay = replay
        self._encoded = reference.encode_images(planned)

    def media(self, tensors: dict[str, torch.Tensor]) -> None:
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

    def model(self, length: int, released: set[str], folder: Path) -> None:
        """What one pass leaves for a later one waits on disk, in `folder`."""
        plan, planned, replay = self._plan, self._planned, self._replay
        injection = Injection(plan.points, self._captured, released)
        spill, logits = Spill(folder), self._engine_logits(length)
        wanted = torch.cat([torch.arange(0), *(rows.positions for _, rows in logits)]).unique()
        ids, prompt = planned.all_ids[:length], len(planned.ids)
        passes = Passes(plan, ids, prompt, self._encoded, self._captured, injection, spill, wanted)
        alone = [
            agreement.run_alone(self._reference, plan, planned, length, dtype, self._encoded, wanted, folder)
            for dtype in dict.fromkeys(("float32", plan.dtype))
        ]
        if scale := injection.find_stream_scale(alone[0].blocks):
            replay.notes.append(f"The engine keeps its residual stream scaled by {scale:.2g}, which its norms undo.")
        rounded: dict[tuple[str, str, int], Lazy] = {}
        drift: dict[str, float] = {}

        def keep(visit: Visit) -> None:
            rounded[visit.point.name, visit.side, visit.call] = spill.keep(visit.reference)

        def compare(visit: Visit) -> None:
            point, engine = visit.point, visit.engine
            noise = rounded.pop((point.name, visit.side, visit.call), None)
            series = self._add(point.name, visit.side, visit.order, point.layer, engine, visit.reference, noise)
            series.dtype, series.rank = dtype_name(visit), visit.rank
            if visit.side == "out" and point.name in alone[0].blocks and series.key not in released:
                drift[point.name] = overall_error(engine.values, picked(alone[0].blocks[point.name], engine.positions))

        start = len(replay.series)
        yardstick = None if plan.dtype == "float32" else passes.run(self._reference.model(plan.dtype), keep)
        oracle = passes.run(self._reference.model("float32"), compare)
        # The rows dealt to these were not their counterparts, and have spoilt the reference: go again without them.
        spoilt = {keys.join(point, side) for point, side in oracle.leftovers}
        if not spoilt <= released:
            del replay.series[start:]
            self.model(length, released | spoilt, folder)
            return
        replay.series[start:] = [series for series in replay.series[start:] if series.key not in spoilt]
        for (point, side), shapes in (injection.misshapen | oracle.leftovers).items():
            self._mismatch(point, side, None, *shapes)
        replay.silent |= injection.silent
        self._caches(oracle, yardstick, injection.order)
        compared = self._logits(logits, oracle, yardstick)
        overall = None if compared is None else agreement.measure(planned, compared, alone[0], alone[-1])
        self._routings(length, oracle, yardstick, overall, alone)
        if overall is not None:
            overall.drift = drift
            replay.agreements.append(overall)

    def _engine_logits(self, length: int) -> list[tuple[Side, Rows[Lazy]]]:
        found = [(side, rows) for side, key in _LOGITS.items() for rows in self._captured.stored(key, range(length))]
        return [(side, own) for side, rows in found if len((own := rows.computed(length)).values)]

    def _logits(self, logits: list[tuple[Side, Rows[Lazy]]], oracle: Pass, yardstick: Pass | None) -> Rows | None:
        """Returns the engine's logits, as far as they were compared."""
        compared: Rows[Table] | None = None
        tokens, ours = self._plan.tokens, oracle.logits.shape[1]
        for side, whole in logits:
            # Past the tokenizer's last id an engine may pad the vocabulary, cut it or mask it.
            width = min(whole.values.shape[1], ours)
            if width < min(ours, tokens or ours):
                self._mismatch(self._plan.head, side, None, str(width), str(ours))
            if tokens and tokens < width and _masks(whole.values, slice(tokens, width)):
                width = tokens
            rows = Rows(narrowed(whole.values, width), whole.positions, whole.steps)
            exact = narrowed(picked(oracle.logits, rows.positions), width)
            noise = None if yardstick is None else narrowed(picked(yardstick.logits, rows.positions), width)
            self._add(self._plan.head, side, _LAST, None, rows, exact, noise)
            compared = compared or rows
            sampled = torch.isin(compared.positions, rows.positions)
            if side == "sampled" and (int(sampled.sum()), compared.values.shape[1]) == rows.values.shape:
                values = tables.replaced(compared.values, sampled, rows.values)  # these are what a user gets
                compared = Rows(values, compared.positions, compared.steps)
        return compared

    def _caches(self, oracle: Pass, yardstick: Pass | None, order: dict[str, int]) -> None:
        if oracle.cannot_decode:
            reason = f"The reference cannot decode: {oracle.cannot_decode}"
            self._replay.gaps.append(Gap(stage=Stage.CACHE, reason=reason))
        for layer, kind in ((int(layer), kind) for layer in self._plan.cache_shapes for kind in _CACHE_KINDS):
            if not (ranks := self._captured.cache(layer, kind)):
                continue
            point = self._plan.cache_point(layer, kind) or ""
            known = oracle.positions(layer, kind) & (yardstick or oracle).positions(layer, kind)
            for rank, rows in enumerate(ranks):
                rows = rows.where(torch.tensor([position in known for position in rows.positions.tolist()]))
                if not len(rows.values):
                    continue
                reference = oracle.cached(layer, kind, rows.positions)
                rotary = oracle.rows[layer, "value"].shape[-1] if kind == "latent" else reference.shape[-1]
                arrange = cache_layouts.arrangement(kind, rows.values, reference, rank, len(ranks), rotary)
                if arrange is None:
                    self._mismatch(point, kind, layer, str([*rows.values.shape[1:]]), str([*reference.shape[1:]]))
                    continue
                noise = None if yardstick is None else arrange(yardstick.cached(layer, kind, rows.positions))
                reached = order.get(keys.join(point, "out"), _LAST)
                series = self._add(point, kind, reached, layer, rows, arrange(reference), noise)
                series.rank = rank if len(ranks) > 1 else None

    def _routings(
        self, length: int, oracle: Pass, yardstick: Pass | None, overall: Agreement | None, alone: list[agreement.Alone]
    ) -> None:
        for point, choice in oracle.choices.items():
            expert_ids = self._captured.rows(keys.join(point, keys.EXPERTS, 0))
            ranks = [as_mask(rows.computed(length), choice.chosen.shape[1]) for rows in expert_ids]
            if ran := ranks or [rows.computed(length) for rows in self._captured.stored(keys.join(point, "in", 0))]:
                rounded = (yardstick or oracle).choices.get(point, choice)
                self._replay.routings.append(compare_choices(self._planned.name, point, ran[0], ranks, choice, rounded))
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
        # Where the reference itself is not finite there is nothing to hold the engine to.
        measured = norms(engine.values, reference)
        finite = measured[:, 1] < np.inf
        if not finite.all():
            self._replay.incomplete.setdefault(self._planned.name, f"the reference gives NaN or infinity at {point}")
        keep = (engine.steps.numpy() != FROM_PREFIX_CACHE) & finite
        error = ratio(measured)[keep]
        noise = np.zeros_like(error)
        if rounded is not None and rounded.shape == reference.shape:
            noise = np.fmax(ratio(norms(rounded, reference))[keep], 0)  # NaN counts as none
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
        if side in ("logits", "sampled"):
            series.peak = packed(peak_error(engine.values, reference).numpy()[keep])
            series.peak_noise = packed(noise if rounded is None else peak_error(rounded, reference).numpy()[keep])
        if series.error:
            self._replay.series.append(series)
        return series

    def _mismatch(self, point: str, side: Side, layer: int | None, engine: str, reference: str) -> None:
        self._replay.mismatches.append(
            Mismatch(input=self._planned.name, point=point, side=side, layer=layer, engine=engine, reference=reference)
        )


def _median(values: np.ndarray) -> float:
    return float(torch.from_numpy(values).median())


def _masks(logits: Table, ids: slice) -> bool:
    return bool(tables.by_row(lambda rows: rows[:, ids].isneginf().any(1), logits).any())
