"""Replace a running engine's values at chosen sites with the reference's values."""

from __future__ import annotations

import torch
from safetensors.torch import load_file

from difftest.observe.probe import Probe
from difftest.trace import keys
from difftest.trace.plan import Plan
from difftest.trace.speculation import matching_path
from difftest.trace.submodules import Intervention, RecordSpec, Site


class Intervener:
    def __init__(self, probe: Probe, plan: Plan, watch: RecordSpec) -> None:
        assert watch.values is not None
        self._probe, self._values = probe, load_file(watch.values)
        self._ids = {planned.name: planned.all_ids for planned in plan.inputs}
        self._interventions = {intervention.site: intervention for intervention in watch.interventions}

    def replacement(self, site: Site, rows: torch.Tensor) -> torch.Tensor | None:
        """Return a copy of `rows` [tokens, width] with the reference's values put in, or None to leave them."""
        if (intervention := self._interventions.get(site)) is None or self._probe.step is None:
            return None
        rows = rows.clone()
        for span in self._probe.step.spans:
            values = self._values.get(keys.join(span.input, site.key))
            if values is None or (values := self._share(intervention, values, rows.shape[1])) is None:
                continue
            own = torch.arange(len(span.ids))
            if span.parents is not None:  # the reference has no values for the drafts that will be rejected
                own = own[matching_path(span.parents, span.ids, self._ids[span.input][span.start + 1 :])]
            positions = torch.arange(span.start, max(span.start, min(span.start + len(own), len(values))))
            if intervention.positions is not None:
                positions = positions[torch.isin(positions, torch.tensor(intervention.positions.get(span.input, [-1])))]
            rows[(own[positions - span.start] + span.row).to(rows.device)] = values[positions].to(rows)
        return rows

    def _share(self, intervention: Intervention, values: torch.Tensor, width: int) -> torch.Tensor | None:
        """Return this rank's part of `values`: all of them, zeros for a partial sum, or a shard. None if none fits."""
        rank = self._probe.launch.parallel.place(self._probe.rank).tensor_rank
        if values.shape[1] == width:
            return torch.zeros_like(values) if intervention.partial and rank else values
        sharded = values.shape[1] == width * self._probe.launch.parallel.tensor
        return values[:, rank * width : (rank + 1) * width] if sharded else None
