"""Give a running engine the reference's values at some sites."""

from __future__ import annotations

import torch
from safetensors.torch import load_file

from difftest.observe.probe import Probe
from difftest.trace import keys
from difftest.trace.submodules import Mend, Site, Watch


class Mending:
    def __init__(self, probe: Probe, watch: Watch) -> None:
        assert watch.values is not None
        self._probe, self._values = probe, load_file(watch.values)
        self._mends = {mend.site: mend for mend in watch.mends}

    def replacement(self, site: Site, rows: torch.Tensor) -> torch.Tensor | None:
        if (mend := self._mends.get(site)) is None or self._probe.step is None:
            return None
        rows = rows.clone()
        for span in self._probe.step.spans:
            values = self._values.get(keys.join(span.input, site.key))
            if values is None or (values := self._share(mend, values, rows.shape[1])) is None:
                continue
            positions = torch.arange(span.start, max(span.start, min(span.start + len(span.ids), len(values))))
            if mend.positions is not None:
                positions = positions[torch.isin(positions, torch.tensor(mend.positions.get(span.input, [-1])))]
            rows[(positions - span.start + span.row).to(rows.device)] = values[positions].to(rows)
        return rows

    def _share(self, mend: Mend, values: torch.Tensor, width: int) -> torch.Tensor | None:
        rank = self._probe.rank
        if values.shape[1] == width:
            return torch.zeros_like(values) if mend.partial and rank else values
        sharded = values.shape[1] == width * self._probe.launch.parallel.tensor
        return values[:, rank * width : (rank + 1) * width] if sharded else None
