"""Decode the prompts that an engine tokenised differently, so that the judge can show them as text."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from difftest.trace.plan import Plan
from difftest.trace.replay import Decoded


def differing(
    tokenizer: Any, plan: Plan, engine: Mapping[str, list[int]], peer: Mapping[str, list[int]]
) -> dict[str, Decoded]:
    """Return both sides of each input whose ids differ. `peer` has the ids of an engine that is the reference."""
    pairs = {p.name: (peer.get(p.name, p.ids), engine[p.name]) for p in plan.inputs if p.name in engine}

    def text(ids: list[int]) -> str:
        return str(tokenizer.decode(ids, skip_special_tokens=False, clean_up_tokenization_spaces=False))

    return {
        name: Decoded(
            reference=text(ours),
            engine=text(theirs),
            tokens={str(token): text([token]) for token in sorted({*ours, *theirs})},
        )
        for name, (ours, theirs) in pairs.items()
        # An engine with another tokenizer can give ids that this one cannot decode.
        if ours != theirs and tokenizer is not None and all(0 <= token < len(tokenizer) for token in (*ours, *theirs))
    }
