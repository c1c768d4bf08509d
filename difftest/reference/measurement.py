"""Replay one input, and measure the engine's activations, caches, logits and routing against the reference's."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch

from difftest.findings import Gap, Stage
from difftest.observe.steps import dtype_name
from difftest.reference import agreement, cache_layouts, patch_order, tables
from difftest.reference.agreement import StandalonePass
from difftest.reference.captured import CapturedInput, Rows
from difftest.reference.conventions import overall_error
from difftest.reference.disk import Spill
from difftest.reference.injection import Injection, Visit
from difftest.reference.model import ReferenceModel
from difftest.reference.passes import Pass, PassRunner
from difftest.reference.pooling.outputs import Compared
from difftest.reference.quantised import unchanged
from difftest.reference.routing import as_mask, compare_choices, logit_noise
from difftest.reference.series import Recorder
from difftest.reference.tables import Lazy, Table, narrowed, packed, picked
from difftest.reference.ties import TiedTokens
from difftest.trace import keys
from difftest.trace.replay import Agreement, Side

_LAST = 1 << 30
"""A `Series.order` that sorts after every point."""
_CACHE_KINDS: tuple[Side, ...] = ("key", "value", "latent", "conv", "state", "cross-key", "cross-value")
_LOGITS: dict[Side, str] = {"logits": keys.ALL_LOGITS, "sampled": keys.SAMPLED_LOGITS}


class Measurement:
    """The measurement of one input. `encoded` has the processor outputs that the reference is given."""

    def __init__(
        self, reference: ReferenceModel, captured: CapturedInput, encoded: dict[str, Any], recorder: Recorder
    ) -> None:
        self._reference, self._captured, self._encoded, self._recorder = reference, captured, encoded, recorder
        self._plan, self._planned, self._replay = recorder.plan, recorder.planned, recorder.replay
        self._quantised = recorder.quantised
        self.pooled: Callable[..., Compared] | None = None
        """`Outputs.compare`, given the input and the engine's output."""
        self._ties = TiedTokens(self._plan, captured)

    def run(self, length: int, released: set[str], folder: Path) -> None:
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
        quantised, run_alone = self._quantised, partial(agreement.run_alone, self._reference, plan, planned, length)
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
            series = self._recorder.add(point.name, visit.side, visit.order, point.layer, engine, reference, noise)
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
            self.run(length, released | corrupted, folder)
            return
        replay.series[start:] = [series for series in replay.series[start:] if series.key not in corrupted]
        for (point, side), shapes in (injection.shape_mismatches | exact.leftovers).items():
            self._recorder.mismatch(point, side, None, *shapes)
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
                self._recorder.mismatch(self._plan.head, side, None, str(width), str(ours))
            if tokens and tokens < width and _masks(full.values, slice(tokens, width)):
                width = tokens
            rows = Rows(narrowed(full.values, width), full.positions, full.steps)
            reference = narrowed(picked(exact.logits, rows.positions), width)
            noise = None if noise_pass is None else narrowed(picked(noise_pass.logits, rows.positions), width)
            self._recorder.add(self._plan.head, side, _LAST, None, rows, reference, noise)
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
            self._recorder.mismatch(self._plan.head, "pooled", None, str([*engine.shape]), str([*reference.shape]))
            return
        steps = torch.full((len(engine),), len(self._captured.steps) - 1)
        rows = Rows(engine, torch.arange(length - len(engine), length), steps)
        self._recorder.add(self._plan.head, "pooled", _LAST, None, rows, reference, compared.rounded)

    def _caches(self, exact: Pass, noise_pass: Pass | None, order: dict[str, int]) -> None:
        """Compare each rank's cache with the reference's, converted to that rank's layout."""
        if exact.cannot_decode:
            reason = f"The reference cannot decode: {exact.cannot_decode}"
            self._replay.gaps.append(Gap(stage=Stage.CACHE, reason=reason))
        config = self._reference.model("float32").config.get_text_config()
        value_scale = getattr(config, "attention_value_scale", None) or 1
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
                arrange = cache_layouts.find_layout(kind, rows.values, reference, rank, len(ranks), rotary, value_scale)
                if arrange is None:
                    self._recorder.mismatch(
                        point, kind, layer, str([*rows.values.shape[1:]]), str([*reference.shape[1:]])
                    )
                    continue
                noise = None if noise_pass is None else arrange(noise_pass.cached(layer, kind, rows.positions))
                reached = order.get(keys.join(point, "out"), _LAST)
                series = self._recorder.add(point, kind, reached, layer, rows, arrange(reference), noise)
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
                if self._quantised and self._quantised.rounds_router(point, choice.logits.shape[1]):
                    self._replay.routings[-1].noise = packed(logit_noise(choice, rounded)[ran[0].positions])
            if ranks and overall is not None:
                agreement.count_flips(overall, point, ranks[0], alone[0], alone[-1])


def _masks(logits: Table, ids: slice) -> bool:
    """Return whether any row has -inf among `ids`."""
    return bool(tables.by_row(lambda rows: rows[:, ids].isneginf().any(1), logits).any())
