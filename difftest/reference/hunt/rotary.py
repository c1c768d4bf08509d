"""The variations of the rotary embedding: its base, its width, and each type of scaling with its options."""

from __future__ import annotations

from collections.abc import Iterator

from difftest.checkpoint.keys import Config
from difftest.trace.hunt import Variation

_KEY, _ORIGINAL, _FACTOR = "rope_parameters", "original_max_position_embeddings", 4.0
_AXES = 3
"""Time, height and width."""
_DYNAMIC = "rope scaling/dynamic"
"""transformers scales nothing here until a request outgrows `max_position_embeddings`, and so should an engine."""
_FIRST = ("rope_theta", "rope scaling", "rope scaling/yarn/attention_factor", "rope scaling/yarn", _DYNAMIC)


def variations(values: Config) -> Iterator[Variation]:
    rope = values.get(_KEY)
    if not isinstance(rope, dict) or not (positions := values.get("max_position_embeddings")):
        return
    by_kind = "rope_type" not in rope  # one set for each kind of layer
    tables = [table for table in (rope.values() if by_kind else [rope]) if isinstance(table, dict)]
    if not tables or any(table.get("rope_type") == "axial" for table in tables):
        return
    head = values.get("qk_rope_head_dim") or values.get("head_dim") or values["hidden_size"] // _heads(values)

    if len(axes := rope.get("mrope_section") or ()) > _AXES:
        fewer = rope | {"mrope_section": [sum(axes[: 1 - _AXES]), *axes[1 - _AXES :]]}
        yield Variation(
            name="mrope_section=3 axes", cause="mrope_section", config={_KEY: fewer}, first=False, undoes={_KEY: rope}
        )

    def changed(table: Config | None, cause: str) -> Config | None:
        return table and table | _changes(table, head, positions)[cause]

    for cause, changes in _changes(tables[0], head, positions).items():
        if cause == "partial_rotary_factor" and "mrope_section" in str(rope):
            continue  # the sections would no longer add up
        if cause.endswith("truncate") and by_kind:
            continue  # transformers looks for that key only at the top level
        new = {kind: changed(table, cause) for kind, table in rope.items()} if by_kind else changed(rope, cause)
        # Where the top level has the original length too, transformers prefers that one.
        restated = {_ORIGINAL: length} if values.get(_ORIGINAL) and (length := changes.get(_ORIGINAL)) else {}
        config = {_KEY: new, **restated}
        yield Variation(
            name=cause, cause=cause, config=config, first=cause in _FIRST, only_for_engines=cause == _DYNAMIC
        )


def _heads(values: Config) -> int:
    return values.get("num_attention_heads") or 1


def _changes(table: Config, head: int, positions: int) -> dict[str, Config]:
    """Return the changes to one set of rotary parameters, by cause. A special case follows its general one."""
    share = table.get("partial_rotary_factor", 1.0)
    scaled = {"factor": _FACTOR, _ORIGINAL: int(positions / _FACTOR)}
    yarn, pairs = {"rope_type": "yarn", **scaled}, int(head * share) // 2
    factors = {name: [1 + step * pair for pair in range(pairs)] for name, step in (("short", 0.25), ("long", 0.5))}
    longrope = {"rope_type": "longrope", **scaled} | {f"{name}_factor": values for name, values in factors.items()}
    proportional = {"rope_type": "proportional", "partial_rotary_factor": 0.5}
    return {
        "rope_theta": {"rope_theta": table.get("rope_theta", 10_000.0) / 20},
        "partial_rotary_factor": {"partial_rotary_factor": 0.25 if share == 0.5 else 0.5},
        "rope scaling": {"rope_type": "linear", "factor": _FACTOR},
        "rope scaling/yarn": yarn,
        "rope scaling/yarn/attention_factor": yarn | {"attention_factor": 1.5},
        "rope scaling/yarn/beta": yarn | {"beta_fast": 8.0, "beta_slow": 2.0},
        "rope scaling/yarn/mscale": yarn | {"mscale": 1.0, "mscale_all_dim": 0.5},
        "rope scaling/yarn/mscale/mscale alone": yarn | {"mscale": 0.5},
        "rope scaling/yarn/mscale/mscale_all_dim alone": yarn | {"mscale_all_dim": 0.5},
        "rope scaling/yarn/truncate": yarn | {"truncate": False},
        "rope scaling/llama3": {"rope_type": "llama3", **scaled, "low_freq_factor": 1.0, "high_freq_factor": 4.0},
        "rope scaling/longrope": longrope,
        "rope scaling/longrope/attention_factor": longrope | {"attention_factor": 1.5},
        "rope scaling/longrope/factor": longrope | {"factor": 4 * _FACTOR},
        "rope scaling/proportional": proportional,
        "rope scaling/proportional/factor": proportional | {"factor": _FACTOR},
        _DYNAMIC: {"rope_type": "dynamic", "factor": _FACTOR},
    }
