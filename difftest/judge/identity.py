"""Say what was tested, in a form that is the same on every machine, so that the gate can tell when it changes."""

from __future__ import annotations

import json
import zlib
from collections.abc import Iterator, Mapping
from typing import Any

from difftest.judge.evidence import Evidence

_LONGEST = 40


def tested(evidence: Evidence) -> dict[str, Any]:
    """Return the summary that is stored as ``measures["tested"]``."""
    seen = {series.input for series in evidence.replay.series}
    # Beyond `quick`, an input that agrees end to end may not be replayed, and which ones are depends on rounding.
    seen |= {p.name for p in evidence.plan.inputs if p.effort != "quick" and evidence.replay.fed.get(p.name)}
    added: dict[str, dict[str, int]] = {}
    for planned in (planned for planned in evidence.plan.inputs if planned.name in seen):
        counts = added.setdefault(planned.effort, {"inputs": 0, "tokens": 0})
        counts["inputs"] += 1
        counts["tokens"] += len(planned.all_ids)
    adapters = {one.name: {"rank": one.rank, "modules": len(one.modules)} for one in evidence.plan.adapters}
    keys = {"lora": adapters, "reload": evidence.reload and evidence.reload.second}
    config = dict(_flattened(evidence.config | {key: value for key, value in keys.items() if value}))
    return {"effort": evidence.plan.effort, "added_by": added, "config": config}


def _flattened(config: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield the config's values by dotted key, without those that say where and by what it was saved."""
    for key, value in config.items():
        if key.startswith("_") or key.endswith("_version"):
            continue
        if isinstance(value, Mapping) and key not in ("id2label", "label2id"):
            yield from _flattened(value, f"{prefix}{key}.")
        else:
            text = json.dumps(value, sort_keys=True)
            short = len(text) <= _LONGEST and "Infinity" not in text and "NaN" not in text
            yield prefix + key, value if short else f"crc32:{zlib.crc32(text.encode()):08x}"
