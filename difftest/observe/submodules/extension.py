"""The `Job.extension` that carries out a `Watch`."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch

from difftest.observe.probe import Probe
from difftest.observe.steps import snapshot
from difftest.observe.submodules import filters
from difftest.observe.submodules.intervention import Mending
from difftest.observe.submodules.taps import Taps
from difftest.trace import records
from difftest.trace.capture import Aligned
from difftest.trace.plan import Plan
from difftest.trace.submodules import Site, Watch


def install(probe: Probe, plan: Plan, aligned: Aligned, watch: dict[str, Any]) -> Callable[[], None]:
    asked, stack = records.build(Watch, watch), ExitStack()
    filters.install(stack, probe, plan, asked)

    def record(site: Site, rows: torch.Tensor) -> None:
        assert probe.step is not None
        probe.step.add(site.key, snapshot(rows))

    for part in asked.inside:
        Taps(stack, probe, plan, aligned, part, record).install()
    if asked.mends:
        mending = Mending(probe, asked)
        for point in dict.fromkeys(mend.site.point for mend in asked.mends):
            Taps(stack, probe, plan, aligned, point, mending.replacement).install()
    return stack.close
