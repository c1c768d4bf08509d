"""Shrink the widths and the head and expert counts in one config section, recognising them by their usual keys."""

from __future__ import annotations

import re
from typing import Any

Section = dict[str, Any]

# In order of precedence: a tower with embed_dim uses hidden_size for its output.
_HIDDEN = ("hidden_size", "n_embd", "d_model", "emb_dim", "embedding_dim", "dim", "width")
_HEADS = ("num_attention_heads", "n_head", "n_heads", "num_heads", "attention_heads")
_KEY_HEADS = re.compile(r"(key_value|kv|key|_k)_heads$|query_groups$|query_group_num$|n_head_kv$")
_EXPERTS = re.compile(r"(^|_)(num|n)_(local_|routed_)?experts$|expert_num$")
_CHOSEN = re.compile(r"experts_per_tok(en)?$|^moe_(top_?)?k$|top_k_experts$|^(moe|router)_topk$")
_GROUPS = re.compile(r"^(n_group|num_expert_group|(mamba_)?n_?groups|o_groups)$")
_FEED_FORWARD = re.compile(
    r"intermediate_(size|dim)|ffn?_(dim|hidden_size)$|^(n_inner|d_inner|d_ff|dff|dim_ff|mlp_dim)$"
)
_A_WIDTH = re.compile(r"dim|size|width|channels|d_ssm|d_model|embd")
_NO_WIDTH = re.compile(r"head|vocab|window|chunk|patch|image|position|rank|kernel|block_size|state|group|merge|pool")
_MAMBA_HEAD_KEYS = (
    ("mamba_n_heads", "mamba_d_head"),
    ("mamba_num_heads", "mamba_head_dim"),
    ("n_mamba_heads", "mamba_headdim"),
    ("num_heads", "head_dim"),
)


def hidden_key(section: Section, tower: bool = False) -> str | None:
    return _find(section, ("embed_dim", *_HIDDEN) if tower else _HIDDEN)


def heads_key(section: Section) -> str | None:
    return _find(section, _HEADS)


def narrowed(section: Section, hidden: int, heads: int, tower: bool = False) -> Section:
    """Return new values for the keys that set widths and counts, given the new hidden size and head count."""
    sizes = {key: value for key, value in section.items() if type(value) is int and value > 0}
    old_hidden, old_heads = sizes.get(hidden_key(section, tower) or ""), sizes.get(heads_key(section) or "")
    changes: Section = {}
    for key, value in section.items():
        if key in sizes:
            changes[key] = _count(key, value, old_heads, heads) or width(key, value, old_hidden, hidden)
        elif isinstance(value, list) and _FEED_FORWARD.search(key) and all(type(each) is int for each in value):
            changes[key] = [width(key, each, old_hidden, hidden) for each in value]
    if hidden_name := hidden_key(section, tower):
        changes[hidden_name] = hidden
    changes |= _mamba_heads(sizes, old_hidden, hidden)
    return {key: value for key, value in changes.items() if value != section[key]}


def width(key: str, value: int, old_hidden: int | None, hidden: int) -> int:
    """Return the new value of ``key`` if it is a width, and else ``value``."""
    if _FEED_FORWARD.search(key):
        if value == old_hidden:
            return hidden  # a header cannot distinguish two equal sizes, so keep them equal
        # Half of either limit is still a multiple of the quantisation group size and the kernel tile size.
        return min(value, 256 if re.search("moe|expert|shared", key) else 512)
    if old_hidden and _A_WIDTH.search(key) and not _NO_WIDTH.search(key) and value % old_hidden == 0:
        return value // old_hidden * hidden
    return value


def _count(key: str, value: int, old_heads: int | None, heads: int) -> int | None:
    if key.startswith("index"):
        return value  # the sparse-attention kernels are built for the published head counts
    if _KEY_HEADS.search(key):
        if key.startswith("linear"):
            return min(value, 2)
        return heads if value == old_heads else min(value, heads // 2 if heads % 2 == 0 else 1)
    if re.search(r"(^|_)heads$|^n_head$", key):
        return heads if value == old_heads and not key.startswith("linear") else min(value, 4)
    if _EXPERTS.search(key):
        return min(value, 8)
    if _CHOSEN.search(key) or _GROUPS.search(key):
        return min(value, 2)
    return 1 if key == "topk_group" else None


def _mamba_heads(sizes: Section, old_hidden: int | None, hidden: int) -> Section:
    """Return a Mamba layer's new head count. Its heads must add up to its expanded width."""
    expand = sizes.get("mamba_expand") or sizes.get("expand")
    for count, size in _MAMBA_HEAD_KEYS:
        if expand and old_hidden and count in sizes and size in sizes:
            inner = min(sizes.get("mamba_d_ssm") or expand * hidden, expand * hidden)
            changes = {count: max(1, inner // sizes[size])}
            return changes | ({"mamba_d_ssm": inner} if "mamba_d_ssm" in sizes else {})
    return {}


def _find(section: Section, names: tuple[str, ...]) -> str | None:
    """Return the first of ``names`` that is set, or else a prefixed form such as ``vt_hidden_size``."""
    keys = [key for key, value in section.items() if type(value) is int and value > 0]
    plain = (name for name in names if name in keys)
    prefixed = (key for name in names if "_" in name for key in keys if key.partition("_")[2] == name)
    return next(plain, None) or next(prefixed, None)
