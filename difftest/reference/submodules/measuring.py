"""Measure each site of one part, with the engine's values injected at the sites before it."""

from __future__ import annotations

from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import torch

from difftest.engines.hf import encoding
from difftest.reference import conventions
from difftest.reference.captured import FROM_PREFIX_CACHE, CapturedInput, Rows
from difftest.reference.injection import Injection
from difftest.reference.model import ReferenceModel
from difftest.reference.quantised import Around, QuantisedKernels, unchanged
from difftest.reference.submodules import patterns
from difftest.reference.submodules.walk import SiteWalk
from difftest.trace.plan import Plan, PlannedInput, Point
from difftest.trace.replay import Series
from difftest.trace.submodules import CORE_INPUTS, Site, SiteMeasurement, SubmoduleTrace

_GROSS = 0.02
"""The median error above which a site may have another meaning in the engine. Such an error is large on most tokens."""
_FLOAT32_NOISE = 1e-5


class _PartDone(Exception):
    """Raised to stop the forward pass, since nothing after the part is needed."""


@dataclass(frozen=True)
class _Pair:
    """The engine's and the reference's values at one site, both [rows, width]."""

    engine: Rows
    reference: torch.Tensor
    partial: bool
    """Whether each rank holds a partial sum."""

    @property
    def error(self) -> torch.Tensor:
        return conventions.relative_error(self.engine.values, self.reference)


class PartReplay:
    """The replay of one part on one input."""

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
        self._encoded = reference.processor_outputs(planned)
        self._routes: list[list[int]] = []

    def incomparable(self) -> set[Site]:
        """Return the sites that mean something else in the engine, such as a query before its scale.

        Reordered rotary pairs are another example. Both a wrong value and a value with another meaning differ grossly
        from the reference. But injecting a wrong value makes the later sites agree better, because the engine computed
        them from it. So each grossly different site is left out in turn, and is incomparable if no other site gets
        worse. The query and key are left out together. The last site has no later site to test it with.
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

    def add_to(self, inside: SubmoduleTrace, incomparable: Collection[Site], quantised: QuantisedKernels) -> None:
        """Measure every site except the `incomparable` ones, and add the results to `inside`."""
        has_noise = self._plan.dtype != "float32" or quantised
        rounded = self._run(self._plan.dtype, incomparable, around=quantised.over) if has_noise else {}
        seen, walk, name = self._run("float32", incomparable), self._walk, self._planned.name
        inside.rotary, inside.router, inside.experts = walk.rotary, walk.router, walk.experts
        if self._routes:
            inside.routes[name] = self._routes
        measurements = {measurement.site: measurement for measurement in inside.measurements}
        head_size = _head_size(walk)
        for order, (site, after) in enumerate(walk.sites.items()):
            if (measurement := measurements.get(site)) is None:
                inside.measurements.append(measurement := SiteMeasurement(site=site, after=after))
            if site in seen:
                by_head = any(later.side == "attended" for later in [*walk.sites][max(0, order - 1) :])
                self._note(measurement, order, seen[site], rounded.get(site), head_size if by_head else None)
            if site in seen and site.side in CORE_INPUTS:
                self._note_lengths(measurement, seen[site], head_size)

    def _note_lengths(self, measurement: SiteMeasurement, seen: _Pair, head_size: int | None) -> None:
        """Compare the length of each head's vector, which a norm sets and a rotation keeps."""
        rows, width = seen.reference.shape
        shape = (rows, -1, head_size if head_size and width % head_size == 0 else width)
        ratios = seen.engine.values.float().reshape(shape).norm(dim=-1) / seen.reference.reshape(shape).norm(dim=-1)
        limit = 2 * torch.finfo(getattr(torch, self._plan.dtype)).eps + 10 * _FLOAT32_NOISE
        measurement.keeps_lengths &= bool(((ratios - 1).abs() <= limit).all())
        if len(first := ratios[seen.engine.positions == 0]):
            # One row may have a single head, so the common factor is taken from all of them.
            uneven = ratios.max() > ratios.min() * (1 + 2 * limit)
            measurement.wrong_unrotated |= bool(((first - 1).abs() > limit).any() and uneven)

    def hidden_sources(self, incomparable: Collection[Site]) -> dict[Site, list[str]]:
        """Return, for each input of the attention core, the modules that feed it and whose output was not compared.

        The order of the calls does not tell, since the query's, key's and value's modules take turns. So each such
        output is made NaN in turn. The engine's values replace it at the next sites that it reaches, which show it.
        """
        seen, found = self._run("float32", incomparable), dict[Site, list[str]]()
        sites = [*self._walk.sites]
        core = [site for site in sites if site.side in CORE_INPUTS and site in seen]
        for site in sites[: sites.index(core[0])] if core else ():
            if site.side == "out" and site not in seen:
                marked = self._run("float32", incomparable, poisoned=site)
                for reached in (one for one in core if one in marked and marked[one].reference.isnan().any()):
                    found.setdefault(reached, []).append(site.module)
        return found

    def _note(
        self, measurement: SiteMeasurement, order: int, seen: _Pair, rounded: _Pair | None, head_size: int | None
    ) -> None:
        """Add this input's series and error patterns to a site's measurement."""
        keep = (seen.engine.steps != FROM_PREFIX_CACHE) & seen.reference.isfinite().all(1)
        if not keep.any():
            return
        engine, reference = seen.engine.where(keep), seen.reference[keep]
        noise = torch.zeros(len(reference))
        if rounded is not None and rounded.reference.shape == seen.reference.shape:
            noise = conventions.relative_error(rounded.reference[keep], reference).nan_to_num(0.0)
        measurement.partial |= seen.partial
        measurement.series.append(
            Series(
                input=self._planned.name,
                point=measurement.site.module,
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
        if measurement.site.side == "routes":  # its columns are experts
            described = [line.replace("channels", "experts") for line in described]
        measurement.patterns[self._planned.name] = described

    def _run(
        self, dtype: str, incomparable: Collection[Site], poisoned: Site | None = None, around: Around = unchanged
    ) -> dict[Site, _Pair]:
        """Run the reference to the end of the part, and return both values of each site that was injected.

        The `incomparable` sites are not injected, and the `poisoned` site is filled with NaN.
        """
        model, seen = self._reference.model(dtype), dict[Site, _Pair]()

        def on_site(site: Site, rows: torch.Tensor) -> torch.Tensor | None:
            if site == poisoned:
                return torch.full_like(rows, torch.nan)
            new = None if site in incomparable else self._exchange(site, rows, seen)
            if site.side == "routes":
                self._routes = (rows if new is None else new)[:, : rows.shape[1] // 2].long().tolist()
            return new

        def stop(*unused: Any) -> None:
            raise _PartDone

        self._walk = walk = SiteWalk(model, self._point, len(self._ids), on_site)
        with (
            self._injection.into(model, range(len(self._ids))),
            self._reference.adapter(self._planned.adapter),
            walk.watching(),
            around(model),
            walk.module.register_forward_hook(stop),
            suppress(_PartDone),
        ):
            model(**encoding.model_inputs(self._ids, self._encoded, model))
        return seen

    def _exchange(self, site: Site, rows: torch.Tensor, seen: dict[Site, _Pair]) -> torch.Tensor | None:
        """Record both values of a site in `seen`, and return the rows to inject, or None if the engine's do not fit."""
        ranks = [rank.where(rank.positions < len(rows)) for rank in self._captured.rows(site.key)]
        if not ranks or not len(ranks[0].values):
            return None
        full, layout = rows.to("cpu", copy=True), ranks[0]
        reference = full[layout.positions]
        values = [rank.values for rank in ranks if len(rank.values) == len(reference)]
        options = [*conventions.candidates({"out": values})]
        convention = conventions.best(options, reference, self._captured.split_experts)
        if convention is None:
            return None
        shown = engine = convention.worst(reference)[0]
        if site.side == "routes":
            count, chosen = self._walk.expert_count or 0, engine[:, : engine.shape[1] // 2]
            if chosen.min() < 0 or chosen.max() >= count:
                return None
            shown, reference = _by_expert(engine, count), _by_expert(reference, count)
        seen[site] = _Pair(replace(layout, values=shown), reference, convention.name.startswith("partial"))
        finite = engine.isfinite().all(1)  # a NaN is not injected, so it is reported only where it starts
        full[layout.positions[finite]] = engine[finite].to(full.dtype)
        return full


def _by_expert(routes: torch.Tensor, experts: int) -> torch.Tensor:
    """Convert [tokens, 2k] ids and weights to [tokens, experts] weights, so that their order does not matter."""
    chosen, weights = routes.chunk(2, 1)
    return torch.zeros(len(routes), experts).scatter_add(1, chosen.long(), weights)


def _head_size(walk: SiteWalk) -> int | None:
    size = getattr(walk.module, "head_dim", None) or getattr(walk.module, "head_size", None)
    return size if isinstance(size, int) else None


def _rms(error: torch.Tensor) -> float:
    return float(error.square().nanmean().sqrt())
