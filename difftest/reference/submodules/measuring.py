"""Measure each site of one part, with the engine's values put in at the sites before it."""

from __future__ import annotations

from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch

from difftest.engines.hf import encoding
from difftest.reference import conventions
from difftest.reference.captured import FROM_PREFIX_CACHE, CapturedInput, Rows
from difftest.reference.injection import Injection
from difftest.reference.model import ReferenceModel
from difftest.reference.submodules import patterns
from difftest.reference.submodules.walk import Walk
from difftest.trace.plan import Plan, PlannedInput, Point
from difftest.trace.replay import Series
from difftest.trace.submodules import CORE_INPUTS, Site, SiteMeasurement, SubmoduleTrace

_GROSS = 0.02
"""A difference of meaning is large on most tokens."""
_FLOAT32_NOISE = 1e-5


class _PartDone(Exception):
    """Nothing after the part is needed."""


@dataclass(frozen=True)
class _Seen:
    engine: Rows
    reference: torch.Tensor
    partial: bool

    @property
    def error(self) -> torch.Tensor:
        return conventions.relative_error(self.engine.values, self.reference)


class PartReplay:
    """One part on one input."""

    def __init__(
        self,
        reference: ReferenceModel,
        plan: Plan,
        point: Point,
        planned: PlannedInput,
        captured: CapturedInput,
        length: int,
        released: Collection[str],
    ) -> None:
        self._reference, self._plan, self._point, self._planned = reference, plan, point, planned
        self._captured, self._ids = captured, planned.all_ids[:length]
        self._injection = Injection(plan.points, captured, released)
        self._encoded = reference.encode_images(planned)
        self._routes: list[list[int]] = []

    def foreign(self) -> set[Site]:
        """Sites that mean something else in the engine, such as a query before its scale or with its pairs reordered.

        What follows from a wrong value agrees better once that value is put into the reference. Not so with these.
        """
        found: set[Site] = set()
        seen = self._run("float32", found)
        floor = 2 * torch.finfo(getattr(torch, self._plan.dtype)).eps + _FLOAT32_NOISE
        for site in [*seen][:-1]:
            if site not in seen or not float(seen[site].error.median()) > _GROSS:
                continue
            pair = CORE_INPUTS[:2]
            together = {other for other in seen if site.side in pair and other.side in pair} | {site}
            without = self._run("float32", found | together)
            if all(not _rms(without[s].error) > 1.1 * _rms(seen[s].error) + floor for s in without.keys() & seen):
                found, seen = found | together, without
        return found

    def add_to(self, inside: SubmoduleTrace, foreign: Collection[Site]) -> None:
        rounded = {} if self._plan.dtype == "float32" else self._run(self._plan.dtype, foreign)
        seen, walk, name = self._run("float32", foreign), self._walk, self._planned.name
        inside.rotary, inside.router, inside.experts = walk.rotary, walk.router, walk.experts
        if self._routes:
            inside.routes[name] = self._routes
        passages = {passage.site: passage for passage in inside.passages}
        head_size = _head_size(walk)
        for order, (site, after) in enumerate(walk.sites.items()):
            if (passage := passages.get(site)) is None:
                inside.passages.append(passage := SiteMeasurement(site=site, after=after))
            if site in seen:
                by_head = any(later.side == "attended" for later in [*walk.sites][max(0, order - 1) :])
                self._note(passage, order, seen[site], rounded.get(site), head_size if by_head else None)

    def _note(
        self, passage: SiteMeasurement, order: int, seen: _Seen, rounded: _Seen | None, head_size: int | None
    ) -> None:
        keep = (seen.engine.steps != FROM_PREFIX_CACHE) & seen.reference.isfinite().all(1)
        if not keep.any():
            return
        engine, reference = seen.engine.where(keep), seen.reference[keep]
        noise = torch.zeros(len(reference))
        if rounded is not None and rounded.reference.shape == seen.reference.shape:
            noise = conventions.relative_error(rounded.reference[keep], reference).nan_to_num(0.0)
        passage.partial |= seen.partial
        passage.series.append(
            Series(
                input=self._planned.name,
                point=passage.site.module,
                side="out",
                order=order,
                layer=self._point.layer,
                dtype=self._plan.dtype,
                positions=engine.positions.tolist(),
                steps=engine.steps.tolist(),
                error=seen.error[keep].tolist(),
                noise=noise.tolist(),
            )
        )
        usual = max(float(noise.median()), torch.finfo(getattr(torch, self._plan.dtype)).eps / 2, _FLOAT32_NOISE)
        described = patterns.describe(engine.values, reference, engine.positions, usual, head_size)
        if passage.site.side == "routes":  # its columns are experts
            described = [line.replace("channels", "experts") for line in described]
        passage.patterns[self._planned.name] = described

    def _run(self, dtype: str, foreign: Collection[Site]) -> dict[Site, _Seen]:
        model, seen = self._reference.model(dtype), dict[Site, _Seen]()

        def on_site(site: Site, rows: torch.Tensor) -> torch.Tensor | None:
            new = None if site in foreign else self._exchange(site, rows, seen)
            if site.side == "routes":
                self._routes = (rows if new is None else new)[:, : rows.shape[1] // 2].long().tolist()
            return new

        def stop(*unused: Any) -> None:
            raise _PartDone

        self._walk = walk = Walk(model, self._point, len(self._ids), on_site)
        with (
            self._injection.into(model, range(len(self._ids))),
            walk.watching(),
            walk.module.register_forward_hook(stop),
            suppress(_PartDone),
        ):
            model(**encoding.model_inputs(self._ids, self._encoded, model))
        return seen

    def _exchange(self, site: Site, rows: torch.Tensor, seen: dict[Site, _Seen]) -> torch.Tensor | None:
        ranks = [rank.where(rank.positions < len(rows)) for rank in self._captured.rows(site.key)]
        if not ranks or not len(ranks[0].values):
            return None
        whole, layout = rows.to("cpu", copy=True), ranks[0]
        reference = whole[layout.positions]
        values = [rank.values for rank in ranks if len(rank.values) == len(reference)]
        reading = conventions.best([*conventions.readings({"out": values})], reference)
        if reading is None:
            return None
        shown = engine = reading.worst(reference)[0]
        if site.side == "routes":
            count, chosen = self._walk.expert_count or 0, engine[:, : engine.shape[1] // 2]
            if chosen.min() < 0 or chosen.max() >= count:
                return None
            shown, reference = _by_expert(engine, count), _by_expert(reference, count)
        seen[site] = _Seen(Rows(shown, layout.positions, layout.steps), reference, reading.name.startswith("partial"))
        finite = engine.isfinite().all(1)  # a NaN is named where it starts, and kept out of the reference
        whole[layout.positions[finite]] = engine[finite].to(whole.dtype)
        return whole


def _by_expert(routes: torch.Tensor, experts: int) -> torch.Tensor:
    """[tokens, 2k] -> [tokens, experts], so that the order of the choices does not matter."""
    chosen, weights = routes.chunk(2, 1)
    return torch.zeros(len(routes), experts).scatter_add(1, chosen.long(), weights)


def _head_size(walk: Walk) -> int | None:
    size = getattr(walk.module, "head_dim", None) or getattr(walk.module, "head_size", None)
    return size if isinstance(size, int) else None


def _rms(error: torch.Tensor) -> float:
    return float(error.square().nanmean().sqrt())
