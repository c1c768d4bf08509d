"""Measure an engine's capture against the reference, one input at a time."""

from __future__ import annotations

import traceback
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

import torch
from safetensors.torch import load_file

from difftest.checkpoint.architecture import first_line
from difftest.engines import crash
from difftest.engines.hf import cache, encoding, layouts
from difftest.engines.hf.captured import BORROWED, CapturedInput, CapturedSteps, Rows
from difftest.engines.hf.injection import Injection, Visit
from difftest.engines.hf.loading import Reference
from difftest.engines.hf.readings import constant_factor, relative_error
from difftest.engines.hf.routing import Choice, watching_routers
from difftest.findings import Gap, Stage
from difftest.trace.capture import ROW_KINDS, Capture
from difftest.trace.plan import Plan, PlannedInput
from difftest.trace.replay import Agreement, Mismatch, Replay, Routing, Series, Side

_ORACLE = "float32"
_LAST = 1 << 30


def measure(reference: Reference, plan: Plan, capture: Capture, released: Collection[str]) -> Replay:
    steps = CapturedSteps(capture)
    replay = Replay(gaps=list(steps.gaps))
    for index, planned in enumerate(plan.inputs):
        captured = CapturedInput(steps, planned, plan.inputs)
        measurement = _Measurement(reference, plan, planned, captured, replay)
        if (media := capture.folder / f"media-{index}.safetensors").exists():
            measurement.media(load_file(media))
        if length := usable_length(planned, captured, replay):
            measurement.model(length, released, crashed=capture.crash() is not None)
    return replay


def usable_length(planned: PlannedInput, captured: CapturedInput, replay: Replay) -> int:
    """How many positions the engine ran on the planned ids. Notes why, if that is not all of them."""
    wanted, fed = planned.all_ids, captured.fed
    replay.fed[planned.name] = fed
    agreeing = (token in (expected, -1) for token, expected in zip(fed, wanted, strict=False))
    length = next((position for position, agrees in enumerate(agreeing) if not agrees), min(len(fed), len(wanted)))
    if captured.skipped and captured.lender is None:
        length, reason = 0, "the engine took its start from a prefix cache that no other input filled alone"
    elif length < min(len(fed), len(wanted)):
        reason = f"the engine's model was fed other ids from position {length} on"
    else:
        reason = f"the engine ran only {length} of its {len(wanted)} positions"
    if length < len(wanted):
        replay.incomplete[planned.name] = reason
    return 0 if planned.images and length < len(planned.ids) else length


@dataclass
class _Pass:
    """What one pass of the reference gave, beyond the points."""

    logits: torch.Tensor
    rows: dict[tuple[int, str], torch.Tensor] = field(default_factory=dict)
    states: dict[tuple[int, str], dict[int, torch.Tensor]] = field(default_factory=lambda: defaultdict(dict))
    choices: dict[str, Choice] = field(default_factory=dict)


class _Measurement:
    def __init__(
        self, reference: Reference, plan: Plan, planned: PlannedInput, captured: CapturedInput, replay: Replay
    ) -> None:
        self._reference, self._plan, self._planned, self._captured = reference, plan, planned, captured
        self._replay = replay
        self._encoded = encoding.with_images(planned, reference.frontend) if planned.images else {}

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

    def model(self, length: int, released: Collection[str], *, crashed: bool) -> None:
        self._ids = self._planned.all_ids[:length]
        self._injection = injection = Injection(self._plan.points, self._captured, released)
        rounded: dict[tuple[str, str, int], torch.Tensor] = {}

        def keep(visit: Visit) -> None:
            rounded[visit.point.name, visit.side, visit.call] = visit.reference

        def compare(visit: Visit) -> None:
            point, noise = visit.point, rounded.pop((visit.point.name, visit.side, visit.call), None)
            series = self._add(point.name, visit.side, visit.order, point.layer, visit.engine, visit.reference, noise)
            series.dtype, series.rank = str(visit.dtype).removeprefix("torch."), visit.rank

        yardstick = None if self._plan.dtype == _ORACLE else self._run(self._plan.dtype, keep)
        start = len(self._replay.series)
        oracle = self._run(_ORACLE, compare)
        if leftovers := self._leftovers:
            # The rows dealt to these were not their counterparts, and have spoilt the reference: go again without.
            if not (keys := {f"{point}|{side}" for point, side in leftovers}) <= set(released):
                del self._replay.series[start:]
                return self.model(length, {*released, *keys}, crashed=crashed)
            self._replay.series[start:] = [series for series in self._replay.series[start:] if series.key not in keys]
        for (point, side), shapes in (injection.misshapen | leftovers).items():
            self._mismatch(point, side, None, *shapes)
        if not crashed:
            self._replay.silent |= injection.silent
        self._logits(oracle, yardstick)
        self._caches(oracle, yardstick)
        self._routings(oracle, yardstick)
        return None

    def _run(self, dtype: str, visited: Any) -> _Pass:
        model, tokens = self._reference.model(dtype), len(self._ids)
        rows: dict[tuple[int, str], torch.Tensor] = {}

        def seen(layer: int, keys: torch.Tensor, values: torch.Tensor) -> None:
            rows[layer, "key"], rows[layer, "value"] = keys.to("cpu", copy=True), values.to("cpu", copy=True)

        with (
            self._injection.into(model, range(tokens), visited),
            cache.RowWatch(seen).over(model),
            watching_routers(model, self._plan.points, tokens) as routers,
        ):
            logits = model(**encoding.model_inputs(self._ids, self._encoded, model))["logits"]
        self._leftovers = self._injection.leftovers()
        result = _Pass(logits[0].cpu(), rows)
        for point, router in routers.items():
            chosen = self._captured.rows(f"{point}|experts|0")
            if choice := router.choice(chosen[0].values.shape[1] if chosen else None):
                result.choices[point] = choice
        if any(kind not in ROW_KINDS for shapes in self._plan.cache_shapes.values() for kind in shapes):
            self._step_through(model, result)
        return result

    def _step_through(self, model: Any, result: _Pass) -> None:
        """One prefill leaves only the last state, so states come from a prefill and real decode steps."""
        prompt, output = min(len(self._planned.ids), len(self._ids)), {}
        try:
            for end in range(prompt, len(self._ids) + 1):
                if end == prompt:
                    start, inputs = 0, encoding.model_inputs(self._ids[:end], self._encoded, model)
                else:
                    start, inputs = end - 1, cache.decode_inputs(model, output, self._ids[end - 1], end - 1)
                with self._injection.into(model, range(start, end)):
                    output = model(**inputs)
                for layer, kind, state in cache.states(cache.cache_of(output), self._plan.layers or 0):
                    result.states[layer, kind][end - 1] = state
        except Exception as error:
            if crash.is_exhaustion(error):
                raise
            traceback.print_exc()
            self._replay.gaps.append(Gap(stage=Stage.CACHE, reason=f"The reference cannot decode: {first_line(error)}"))

    def _logits(self, oracle: _Pass, yardstick: _Pass | None) -> None:
        sides: dict[Side, str] = {"logits": "logits|all", "sampled": "logits|sampled"}
        for side, key in sides.items():
            for rows in self._captured.rows(key):
                rows = rows.where(rows.positions < len(self._ids))
                if not len(rows.values):
                    continue
                # Past the tokenizer's last id an engine may pad the vocabulary, cut it or mask it.
                width = min(rows.values.shape[1], oracle.logits.shape[1])
                if width < min(oracle.logits.shape[1], self._plan.tokens or _LAST):
                    self._mismatch(self._plan.head, side, None, str(width), str(oracle.logits.shape[1]))
                if self._plan.tokens and rows.values[:, self._plan.tokens : width].isneginf().any():
                    width = self._plan.tokens
                rows = Rows(rows.values[:, :width], rows.positions, rows.steps)
                noise = None if yardstick is None else yardstick.logits[rows.positions, :width]
                self._add(self._plan.head, side, _LAST, None, rows, oracle.logits[rows.positions, :width], noise)
                if side == "logits":
                    self._agreement(rows)

    def _agreement(self, rows: Rows) -> None:
        if any(earlier.input == self._planned.name for earlier in self._replay.agreements):
            return  # from another rank
        model = self._reference.model(_ORACLE)
        with torch.no_grad():
            alone = model(**encoding.model_inputs(self._ids, self._encoded, model))["logits"][0].cpu()
        theirs = rows.values.double().log_softmax(1)
        ours = alone[rows.positions, : theirs.shape[1]].double().log_softmax(1)
        kl = torch.nn.functional.kl_div(theirs, ours, reduction="none", log_target=True).sum(1)
        same_top = theirs.argmax(1) == ours.argmax(1)
        self._replay.agreements.append(Agreement(input=self._planned.name, kl=kl.tolist(), same_top=same_top.tolist()))

    def _caches(self, oracle: _Pass, yardstick: _Pass | None) -> None:
        for layer in map(int, self._plan.cache_shapes):
            sides: tuple[Side, ...] = ("key", "value", "latent", "conv", "state")
            for kind in sides:
                ranks = self._captured.cache(layer, kind)
                for rank, rows in enumerate(ranks):
                    self._cache(layer, kind, rows, rank, len(ranks), oracle, yardstick)

    def _cache(
        self, layer: int, kind: Side, rows: Rows, rank: int, ranks: int, oracle: _Pass, yardstick: _Pass | None
    ) -> None:
        point = self._plan.cache_point(layer, kind) or ""
        known = range(len(self._ids)) if kind in ROW_KINDS else oracle.states[layer, kind].keys()
        if kind not in ROW_KINDS and yardstick is not None:
            known = oracle.states[layer, kind].keys() & yardstick.states[layer, kind].keys()
        rows = rows.where(torch.tensor([position in known for position in rows.positions.tolist()]))
        reference = _cached(oracle, layer, kind, rows.positions)
        if reference is None:
            return
        rotary = oracle.rows[layer, "value"].shape[-1] if kind == "latent" else reference.shape[-1]
        arrange = layouts.arrangement(kind, rows.values, reference, rank, ranks, rotary)
        if arrange is None:
            self._mismatch(point, kind, layer, str([*rows.values.shape[1:]]), str([*reference.shape[1:]]))
            return
        noise = None if yardstick is None else _cached(yardstick, layer, kind, rows.positions)
        order = self._injection.order.get(f"{point}|out", _LAST)
        series = self._add(
            point, kind, order, layer, rows, arrange(reference), None if noise is None else arrange(noise)
        )
        series.rank = rank if ranks > 1 else None

    def _routings(self, oracle: _Pass, yardstick: _Pass | None) -> None:
        for point, choice in oracle.choices.items():
            outputs, ranks = self._captured.rows(f"{point}|in|0"), self._captured.rows(f"{point}|experts|0")
            rows = next(iter(ranks or outputs), None)
            if rows is None:
                continue
            keep = (rows.positions < len(self._ids)) & (rows.steps != BORROWED)
            positions, experts = rows.positions[keep], choice.chosen.shape[1]
            ours = choice.chosen[positions]
            rounded = yardstick.choices[point].chosen[positions] if yardstick and point in yardstick.choices else ours
            routing = Routing(
                input=self._planned.name,
                point=point,
                experts=experts,
                reached=ours.any(0).nonzero()[:, 0].tolist(),
                positions=positions.tolist(),
                steps=rows.steps[keep].tolist(),
                margin=choice.margin[positions].tolist(),
                flipped=[False] * len(positions) if ranks else None,
                noise_flipped=(rounded != ours).any(1).tolist(),
            )
            for chosen in (rank.values[keep].long() for rank in ranks if len(rank.values) == len(keep)):
                # An id past the last expert is a shared expert, fused in as one more.
                ids = chosen.where((chosen >= 0) & (chosen < experts), experts)
                theirs = torch.zeros(len(ids), experts + 1, dtype=torch.bool).scatter(1, ids, True)[:, :experts]
                for row in (theirs != ours).any(1).nonzero()[:, 0].tolist():
                    assert routing.flipped is not None
                    routing.flipped[row] = True
                    routing.choices[str(routing.positions[row])] = [
                        t[row].nonzero()[:, 0].tolist() for t in (theirs, ours)
                    ]
            self._replay.routings.append(routing)

    def _add(
        self,
        point: str,
        side: Side,
        order: int,
        layer: int | None,
        engine: Rows,
        reference: torch.Tensor,
        rounded: torch.Tensor | None,
    ) -> Series:
        # Where the reference itself is not finite there is nothing to hold the engine to.
        keep = (engine.steps != BORROWED) & reference.flatten(1).isfinite().all(1)
        error = relative_error(engine.values, reference)[keep]
        comparable = rounded is not None and rounded.shape == reference.shape
        noise = (
            relative_error(rounded, reference)[keep] if rounded is not None and comparable else torch.zeros_like(error)
        )
        suspect = len(error) and float(error.median()) > max(2 * float(noise.median()), 1e-5)
        series = Series(
            input=self._planned.name,
            point=point,
            side=side,
            order=order,
            layer=layer,
            dtype=str(engine.values.dtype).removeprefix("torch."),
            positions=engine.positions[keep].tolist(),
            steps=engine.steps[keep].tolist(),
            error=error.tolist(),
            noise=noise.nan_to_num(0.0).tolist(),
            factor=constant_factor(engine.values, reference) if suspect else None,
        )
        if series.error:
            self._replay.series.append(series)
        return series

    def _mismatch(self, point: str, side: Side, layer: int | None, engine: str, reference: str) -> None:
        self._replay.mismatches.append(
            Mismatch(input=self._planned.name, point=point, side=side, layer=layer, engine=engine, reference=reference)
        )


def _cached(source: _Pass, layer: int, kind: str, positions: torch.Tensor) -> torch.Tensor | None:
    if not len(positions):
        return None
    if kind not in ROW_KINDS:
        return torch.stack([source.states[layer, kind][position] for position in positions.tolist()])
    if (layer, "key") not in source.rows:
        return None
    if kind == "latent":
        return torch.cat([source.rows[layer, "key"], source.rows[layer, "value"]], -1)[positions]
    return source.rows[layer, kind][positions]
