"""Per-family special cases, as a last resort: what published checkpoints have but config classes do not describe."""

from __future__ import annotations

from typing import Any

FULL, SLIDING, LINEAR = "full_attention", "sliding_attention", "linear_attention"

ALIASES: dict[str, tuple[str, dict[str, Any]]] = {
    "pixtral": ("llava", {"vision_config": {"model_type": "pixtral"}}),
}
"""Common names of architectures that have another model type in transformers."""

SUB_TYPES: dict[str, dict[str, Any]] = {
    "cohere2_vision": {"text_config": {"model_type": "cohere2_moe"}},
    "granite4_vision": {"vision_config": {"model_type": "siglip_vision_model"}},
}
"""The published models' sub-configs, where they are of another type than the class's default."""

TOWERS: dict[tuple[str, str], dict[str, Any]] = {
    ("llava", "pixtral"): {
        "text_config": {"model_type": "mistral", "sliding_window": None},
        "vision_config": {"hidden_act": "silu"},
        "vision_feature_layer": -1,
        "vision_feature_select_strategy": "full",
    },
}
"""Settings that go with a model type and its vision tower's type."""

_ONE_WINDOW = {"layer_types": [SLIDING, FULL], "num_hidden_layers": 2}
_INDEXER = {
    "indexer_n_heads": 4,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 128,
    "indexer_budget": 2048,
    "indexer_compress_ratio": 4,
    "ngram_vocab_size_base": 512,
    "output_gate_type": "sigmoid",
}
_TEXT_GRID = {"rope_type": "default", "rope_theta": 10_000.0, "mrope_section": [12, 10, 10]}
_FIRST_BLOCK: dict[str, Any] = {"insert_layer_id": 0}
_OMNI = dict.fromkeys(("vision_start_token_id", "vision_end_token_id", "audio_end_token_id"), 0)
_MUSE_TOWER = {"pos_emb_height": 8, "pos_emb_width": 8, "layer_types": ["window_attention", FULL]}

SETTINGS: dict[str, dict[str, Any]] = {
    "aria": {"projector_patch_to_query_dict": {"196": 256}, "vision_config": {"image_size": 980, "patch_size": 70}},
    "bamba": {"attn_layer_indices": [1]},
    "cohere2_vision": {"vision_config": {"image_size": 128, "patch_size": 4}}  # its processor assumes 16 by 16 tokens
    | {"text_config": {"max_position_embeddings": 1024}},
    "cohere_compass": {"tie_word_embeddings": True},
    "cohere_compass_text": {"rope_parameters": {FULL: _TEXT_GRID | {"mrope_interleaved": True}}},
    "cosmos3_edge_text": {"rope_parameters": _TEXT_GRID},
    "deepseek_v4": {"head_dim": 512, "num_key_value_heads": 1},  # the engines' kernels take no other width
    "deepseek_v2": {"n_group": 1, "topk_group": 1, "first_k_dense_replace": 1},
    "dory": {**_ONE_WINDOW, "layer_types": [SLIDING, FULL] * 2, "num_hidden_layers": 4}
    | {"n_input_layers": 1, "n_output_layers": 1},
    "dots1": {"n_routed_experts": 8, "n_shared_experts": 1, "first_k_dense_replace": 1},
    "dbrx": {"attn_config": {"rope_theta": 500_000.0, "kv_n_heads": 2, "clip_qkv": 8.0}},
    "ernie4_5_vl_moe_text": {
        "rope_parameters": _TEXT_GRID | {"mrope_section": [11, 11, 10]},
        "moe_intermediate_size": [256, 128],
    },
    "glm4v_text": {"rope_parameters": _TEXT_GRID | {"partial_rotary_factor": 0.5, "mrope_section": [4, 6, 6]}},
    "glm5_next_text": {"layer_types": [LINEAR, "indexed_attention"], "num_hidden_layers": 2}
    | {"mlp_layer_types": ["dense", "sparse"]},
    "glm_ocr_text": {
        "rope_parameters": _TEXT_GRID | {"partial_rotary_factor": 1.0, "mrope_section": [8, 12, 12]},
        "intermediate_size": 768,  # the engines take the merger's width from it, and transformers from the tower
    },
    "gpt_neo": {"attention_types": [[["global", "local"], 1]], "num_layers": 2},
    "granite4_vision": {
        "downsample_rate": "2/4",
        "vision_feature_select_strategy": "full",
        "qformer_config": {"intermediate_size": 3072},
        "deepstack_layer_map": [[-1, 0]],
        "spatial_target_layers": [1, 1, 1, 1],
        "image_grid_pinpoints": [[256, 512], [512, 256]],
    },
    "granitemoehybrid": {"layer_types": [LINEAR, FULL], "num_hidden_layers": 2},
    "hrm_text": {"prefix_lm": False},  # without token types, which a prompt does not have, transformers is causal
    "hunyuan_v1_moe": {"num_experts": 8, "moe_topk": 2},
    "hunyuan_vl_text": {"rope_parameters": _TEXT_GRID | {"mrope_section": [8, 8, 8, 8]}},
    "hy_v4_vl": {f"{kind}_{end}_token_id": 0 for kind in ("image", "video") for end in ("start", "end")}
    | {"image_newline_token_id": 0},
    "kimi_k25": {"tie_word_embeddings": False},
    "laguna": _ONE_WINDOW,
    "lfm2": {"layer_types": ["conv", FULL], "num_hidden_layers": 2, "block_auto_adjust_ff_dim": False},
    "lfm2_moe": {"layer_types": ["conv", FULL, "conv"], "num_hidden_layers": 3, "num_dense_layers": 1},
    "llama4_vision_model": {"intermediate_size": 512}
    | dict.fromkeys(("projector_input_dim", "projector_output_dim", "vision_output_dim"), 256),
    "mellum": _ONE_WINDOW,
    "mimo_v2_flash": {"head_dim": 192, "v_head_dim": 128},  # a third of the head is rotated, and must be even
    **{name: _FIRST_BLOCK | {"vision_config": _FIRST_BLOCK} for name in ("minicpmv4_6", "minicpmv4_7")},
    "minimax_m3_vl_text": {
        "rope_parameters": {"rope_type": "default", "rope_theta": 5e6, "partial_rotary_factor": 0.5}
    },
    "mistral3": {"vision_config": {"hidden_act": "silu"}},
    "mllama_vision_model": {"intermediate_layers_indices": [0], "vision_output_dim": 256, "num_global_layers": 1},
    "molmo2": {
        "adapter_config": {"hidden_size": 128, "text_hidden_size": 256, "vision_feature_layer": [1, 0]}
        | {"num_attention_heads": 2},
        "vision_config": {"image_size": [378, 378]},
    },
    **{name: {"out_hidden_size": 512, "vision_config": _MUSE_TOWER} for name in ("muse_glimmer", "muse_spark")},
    "muse_spark_audio": {"num_hidden_layers": 4, "hidden_sizes": [16, 16, 32, 32], "depths": [1, 1, 1, 1]}
    | {"out_hidden_size": 256},
    "muse_spark_text": {"moe_hidden_size": 128},
    "gemma3": {"vision_config": {"vision_use_head": False}},
    "olmo_hybrid": dict.fromkeys(("linear_key_head_dim", "linear_value_head_dim"), 64),  # saving splits them evenly
    "phi": {"intermediate_size": 1024},  # four times the hidden size, as in every published model
    **dict.fromkeys(("qwen2_5_omni_thinker", "qwen3_omni_moe_thinker"), _OMNI),
    "qwen3_omni_moe_vision_encoder": {"image_size": 128},
    "qwen3_vl_moe_vision": {"depth": 3, "deepstack_visual_indexes": [0, 1, 2]},
    "qwen3_vl_moe_text": {"moe_intermediate_size": 64},  # transformers tells the two layouts of experts by shape
    "qwen4_exp_text": _INDEXER,
    "step3p5": {"sliding_window": 16, "max_position_embeddings": 2048, **_ONE_WINDOW}
    | {"mlp_layer_types": ["dense", "sparse"], "share_expert_dim": 256},
    "step3p5_vision": {"image_size": 728},
    "whisper": {"encoder_layers": 2, "max_source_positions": 100},
    "siglip_vision_model": {"vision_use_head": False},
    "siglip2_vision_model": {"vision_use_head": False},
    "zamba2": {"num_key_value_heads": 4},
}
"""Overrides for class defaults that omit a kind of layer, do not build, or differ from every published model."""


def renames(config: dict[str, Any]) -> list[tuple[str, str]]:
    """Return regex substitutions that restore the published tensor names where saving writes other names."""
    tower = (config.get("vision_config") or {}).get("model_type", "")
    if tower.startswith(("clip", "siglip")):
        return [(r"(^|\.)vision_tower\.(?!vision_model\.)", r"\1vision_tower.vision_model.")]
    if config["model_type"] == "cosmos3_edge":
        return [
            (r"^(model\.visual\..*\.)to_([qkv])\.", r"\1\2_proj."),
            (r"^(model\.visual\..*\.)up_proj\.", r"\1fc1."),
            (r"^(model\.visual\..*\.)down_proj\.", r"\1fc2."),
        ]
    if config["model_type"] == "qwen2_5_omni_thinker":
        return [("^", "thinker.")]
    if config["model_type"] == "qianfan_ocr":
        return [(r"^language_model\.model\.encoder\.", "language_model.model.")]
    if config["model_type"] in ("hy_v4", "hy_v4_vl"):
        return [
            (r"\.hc_pre\.(hc_\w+_layer)\.", r".\1.hc_pre."),
            (r"\.hc_pre\.hc_head\.|\.hc_head\.hc_pre\.", ".hc_head."),
            (r"(\.mlp\..*)linear_gate\.", r"\1gate_proj."),
        ]
    if config["model_type"] == "olmo_hybrid":
        return [("attention_layer_norm", "input_layernorm"), ("feedforward_layer_norm", "post_attention_layernorm")]
    if config["model_type"] == "kimi_linear":
        return [(r"\.block_sparse_moe\.((gate|up|down)_proj\.)", r".mlp.\1")]
    if config["model_type"] == "kimi_k25":
        return [
            (r"^language_model\.model\.blocks\.", "language_model.model.layers."),
            (r"^model\.mm_projector\.", "mm_projector."),
            (r"^vision_tower\.encoder\.patch_embed\.", "vision_tower.patch_embed."),
        ]
    return []


TRANSPOSED = {"qwen3_vl_moe": r"\.experts\.(gate_up|down)_proj$"}
"""The tensors whose last two axes are in another order in published checkpoints."""

WITH_INDEX = ("llama4",)
"""The types for which an engine looks up the vision tower's tensors in the index of the shards."""

WEIGHTS_FOLDER = {"cosmos3_edge": "transformer"}
"""The subfolder in which the engines look for the weights."""

PREPROCESSOR_FILE: dict[str, dict[str, Any]] = {"minimax_m3_vl": {"size": [672, 672]}}
"""The content of preprocessor_config.json, for an engine that reads it with a processor of its own."""

ONE_POSITION_AXIS = ("minicpmv4_6",)
"""The types that give an M-RoPE text model plain positions. Their published configs have no M-RoPE sections."""

ARCHITECTURES = {
    "exaone": "ExaoneForCausalLM",
    "internlm3": "InternLM3ForCausalLM",
    "iquestcoder": "IQuestCoderForCausalLM",
    "kimi_k25": "KimiK25ForConditionalGeneration",
    "param2moe": "Param2MoEForCausalLM",
    "sarvam_mla": "SarvamMLAForCausalLM",
    "sarvam_moe": "SarvamMoEForCausalLM",
}
"""The published class name, where transformers spells it otherwise or uses another family's class."""

OWN_CONFIG_CLASS = (
    "internlm3",
    "iquestcoder",
    "lfm3",
    "lfm3_vl",
    "mimo_v2_flash",
    "molmo2",
    "param2moe",
    "sarvam_mla",
    "sarvam_moe",
    "step3p7",
)
"""The types whose published checkpoints bring a config class, which an engine uses under `trust_remote_code`."""
