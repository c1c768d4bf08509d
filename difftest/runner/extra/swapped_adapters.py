"""Replay a few inputs with another adapter than their own. No engine is needed.

A replay without the adapter shows whether its effect is above rounding, so that a match means that it was applied. For
an input that diverges, the other replays show whether the engine gave it the wrong adapter.
"""

from __future__ import annotations

from dataclasses import replace

from difftest.errors import CouldNotTest
from difftest.judge import Evidence, lora_inputs
from difftest.runner.extra.base import ExtraRun
from difftest.trace import records
from difftest.trace.capture import Capture
from difftest.trace.lora import SwappedReplay
from difftest.trace.plan import PlannedInput

_MOST_DIVERGING, _MOST_OTHERS = 2, 4
_ENOUGH_TOKENS = 16


class SwappedAdaptersRun(ExtraRun):
    captures = 0

    def after(self, evidence: Evidence, capture: Capture) -> None:
        plan, replay = evidence.plan, evidence.replay
        if not plan.adapters:
            return
        # A hit's rows were computed by another request, which a plan with other adapters could not find.
        replayed = {series.input for series in replay.series}
        usable = [p for p in plan.inputs if p.name in replayed and not p.media and not replay.steps[p.name][0].start]
        usable.sort(key=lambda planned: (len(planned.all_ids) < _ENOUGH_TOKENS, len(planned.all_ids)))
        shortest = {planned.adapter: planned for planned in reversed(usable)}
        wanted: dict[str | None, list[PlannedInput]] = {None: [p for p in shortest.values() if p.adapter]}
        wrong = lora_inputs.first_wrong(evidence)
        for planned in [p for name in wrong for p in usable if p.name == name][:_MOST_DIVERGING]:
            for other in [None, *(adapter.name for adapter in plan.adapters[:_MOST_OTHERS])]:
                if other != planned.adapter and planned not in wanted.setdefault(other, []):
                    wanted[other].append(planned)
        try:
            for adapter, inputs in wanted.items():
                evidence.swapped += self._replay(evidence, capture, adapter, inputs) if inputs else []
        except CouldNotTest:
            return  # the judge allows no match for an adapter without such a replay

    def _replay(
        self, evidence: Evidence, capture: Capture, adapter: str | None, inputs: list[PlannedInput]
    ) -> list[SwappedReplay]:
        plan_file = self.folder / "swapped.json"
        # Above quick effort, an input gets no end-to-end figures, which would cost another pass.
        swapped = [replace(planned, adapter=adapter, group=None, effort="standard") for planned in inputs]
        records.write(plan_file, replace(evidence.plan, inputs=swapped, stress=None))
        other = replace(evidence, replay=self.reference.replay(capture, evidence.misaligned, plan_file))
        return [
            replace(lora_inputs.summary(other, p.name, adapter), fitting=lora_inputs.fitting(evidence, other, p.name))
            for p in inputs
        ]
