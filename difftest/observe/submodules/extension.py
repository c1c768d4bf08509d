"""The `Job.extension` that carries out a `RecordSpec`."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch

from difftest.observe.probe import Probe
from difftest.observe.steps import snapshot
from difftest.observe.submodules import filters
from difftest.observe.submodules.intervention import Intervener
from difftest.observe.submodules.taps import Taps
from difftest.trace import records
from difftest.trace.capture import Aligned
from difftest.trace.plan import Plan
from difftest.trace.submodules import RecordSpec, Site


def install(probe: Probe, plan: Plan, aligned: Aligned, watch: dict[str, Any]) -> Callable[[], None]:
    """Install the filters, taps and interventions that `watch` asks for, and return a function that removes them."""
    asked, stack = records.build(RecordSpec, watch), ExitStack()
    filters.install(stack, probe, plan, asked)

    def record(site: Site, rows: torch.Tensor) -> None:
        assert probe.step is not None
        probe.step.add(site.key, snapshot(rows))

    for part in asked.inside:
        Taps(stack, probe, plan, aligned, part, record).install()
    if asked.interventions:
        intervener = Intervener(probe, plan, asked)
        for point in dict.fromkeys(intervention.site.point for intervention in asked.interventions):
            Taps(stack, probe, plan, aligned, point, intervener.replacement).install()
    return stack.close
