"""Per-family special cases, as a last resort: what published checkpoints have but config classes do not describe."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

FULL, SLIDING, LINEAR = "full_attention", "sliding_attention", "linear_attention"

ALIASES: dict[str, tuple[str, dict[str, Any]]] = {
    "pixtral": ("llava", {"vision_config": {"model_type": "pixtral"}}),
}
"""Common names of architectures that have another model type in transformers."""

TOWERS: dict[tuple[str, str], dict[str, Any]] = {
    ("llava", "pixtral"): {
        "text_config": {"model_type": "mistral", "sliding_window": None},
        "vision_config": {"hidden_act": "silu"},
        "vision_feature_layer": -1,
        "vision_feature_select_strategy": "full",
    },
}
"""Settings that go with a model type and its vision tower's type."""

_SIGMOID_ROUTER = {"scoring_func": "sigmoid", "topk_method": "noaux_tc", "moe_layer_freq": 1}
_GROUPED = {"n_group": 1, "topk_group": 1}

SETTINGS: dict[str, dict[str, Any]] = {
    "bamba": {"attn_layer_indices": [1]},
    "deepseek_v2": {**_GROUPED, "scoring_func": "softmax", "moe_layer_freq": 1, "first_k_dense_replace": 1},
    "deepseek_v3": _SIGMOID_ROUTER,
    "deepseek_v32": _SIGMOID_ROUTER,
    "dots1": {**_SIGMOID_ROUTER, "n_routed_experts": 8, "n_shared_experts": 1, "first_k_dense_replace": 1},
    "dbrx": {"attn_config": {"rope_theta": 500_000.0, "kv_n_heads": 2, "clip_qkv": 8.0}},
    "gpt_bigcode": {"num_key_value_heads": 1},  # what its default, multi_query, means
    "gpt_neo": {"attention_types": [[["global", "local"], 1]], "num_layers": 2},
    "glm4_moe_lite": {"topk_method": "noaux_tc"},
    "granitemoehybrid": {"layer_types": [LINEAR, FULL], "num_hidden_layers": 2},
    "lfm2": {"layer_types": ["conv", FULL], "num_hidden_layers": 2, "block_auto_adjust_ff_dim": False},
    "lfm2_moe": {"layer_types": ["conv", FULL, "conv"], "num_hidden_layers": 3, "num_dense_layers": 1},
    "mistral3": {"vision_config": {"hidden_act": "silu"}},
    "gemma3": {"vision_config": {"vision_use_head": False}},
    "whisper": {"encoder_layers": 2, "max_source_positions": 100},
    "siglip_vision_model": {"vision_use_head": False},
}
"""Overrides for class defaults that omit a kind of layer, do not build, or differ from every published model."""


def _interval(config: dict[str, Any]) -> dict[str, Any]:
    kinds = config["layer_types"]
    return {"full_attention_interval": kinds.index(FULL) + 1 if FULL in kinds else len(kinds) + 1}


def _lfm2(config: dict[str, Any]) -> dict[str, Any]:
    hidden = config["hidden_size"]
    return {"conv_dim": hidden, "block_dim": hidden, "block_ff_dim": config["intermediate_size"]}


def _kimi_linear(config: dict[str, Any]) -> dict[str, Any]:
    numbers = list(enumerate(config["layer_types"], 1))
    linear = {
        "kda_layers": [number for number, kind in numbers if kind == LINEAR],
        "full_attn_layers": [number for number, kind in numbers if kind != LINEAR],
        "num_heads": config["linear_num_heads"],
        "head_dim": config["linear_head_dim"],
        "short_conv_kernel_size": config["linear_conv_kernel_dim"],
    }
    dense = config["mlp_layer_types"].count("dense")
    return {"linear_attn_config": linear, "mla_use_nope": True, "first_k_dense_replace": dense}


ENGINE_ONLY_KEYS: dict[str, Callable[[dict[str, Any]], dict[str, Any]]] = {
    **dict.fromkeys(("bert", "roberta", "xlm-roberta"), lambda config: {"position_embedding_type": "absolute"}),
    "gemma2": lambda config: {"hidden_act": config["hidden_activation"]},
    "kimi_linear": _kimi_linear,
    "lfm2": _lfm2,
    "lfm2_moe": _lfm2,
    "qwen3_next": _interval,
    "qwen3_5_text": _interval,
    "qwen3_5_moe_text": _interval,
}
"""Keys that only the engines read, worked out from the keys that transformers saves."""


def renames(config: dict[str, Any]) -> list[tuple[str, str]]:
    """Return regex substitutions that restore the published tensor names where saving writes other names."""
    tower = (config.get("vision_config") or {}).get("model_type", "")
    if tower.startswith(("clip", "siglip")):
        return [(r"(^|\.)vision_tower\.(?!vision_model\.)", r"\1vision_tower.vision_model.")]
    if config["model_type"] == "kimi_linear":
        return [(r"\.block_sparse_moe\.((gate|up|down)_proj\.)", r".mlp.\1")]
    if config["model_type"] == "kimi_k25":
        return [
            (r"^language_model\.model\.blocks\.", "language_model.model.layers."),
            (r"^model\.mm_projector\.", "mm_projector."),
            (r"^vision_tower\.encoder\.patch_embed\.", "vision_tower.patch_embed."),
        ]
    return []


ARCHITECTURES = {"kimi_k25": "KimiK25ForConditionalGeneration"}
"""The published class name, where transformers spells it otherwise."""

TOKENS: dict[str, dict[str, str]] = {
    "Gemma3Processor": {
        "boi_token": "<start_of_image>",
        "eoi_token": "<end_of_image>",
        "image_token": "<image_soft_token>",
    },
    "InternVLProcessor": {
        "start_image_token": "<img>",
        "end_image_token": "</img>",
        "context_image_token": "<IMG_CONTEXT>",
        "video_token": "<video>",
    },
}
"""Tokens that a processor reads from the tokenizer and that the engines hard-code, by processor class."""

UNNAMED_TOKENS = {"Gemma3Processor": ["\n" * length for length in range(1, 5)]}
"""Tokens that only the engines look up, by processor class."""
