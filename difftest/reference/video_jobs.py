"""The reference's job that encodes video inputs again, from the frames that an engine takes."""

from __future__ import annotations

from pathlib import Path

from difftest.engines.hf import encoding
from difftest.engines.hf.loading import Frontend
from difftest.trace import records
from difftest.trace.plan import Plan, PlanRequest


def encode(folder: str, plan: str, names: list[str]) -> None:
    """Rewrite the ids of the inputs `names` in the plan's file. No model is loaded, as the engine may hold the GPU."""
    request, planned = records.read(Path(folder, "plan-request.json"), PlanRequest), records.read(Path(plan), Plan)
    frontend = Frontend(request.reference, request.trust_remote_code)
    for item in (item for item in planned.inputs if item.name in names):
        item.ids = encoding.token_ids(item, frontend, True)
        planned.token_text |= {str(token): frontend.tokenizer.decode([token]) for token in set(item.ids)}
    records.write(Path(plan), planned)
