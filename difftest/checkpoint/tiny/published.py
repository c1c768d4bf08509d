"""The keys that published configs carry and transformers does not save. The engines read them.

Each is worked out from the keys that transformers does save, so it states what transformers computes.
"""

from __future__ import annotations

from collections.abc import Callable

from difftest.checkpoint.keys import Config
from difftest.checkpoint.tiny.families import FULL, LINEAR, SLIDING

Rule = Callable[[Config], Config]


def _fixed(**keys: object) -> Rule:
    return lambda config: dict(keys)


def _copies(**sources: str) -> Rule:
    return lambda config: {key: config[source] for key, source in sources.items()}


def _head_dim(config: Config) -> Config:
    return {"head_dim": config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]}


def _dense_layers(config: Config) -> Config:
    kinds = [*config["mlp_layer_types"], "sparse"]
    return {"first_k_dense_replace": kinds.index("sparse")}


def _sparse_flags(key: str) -> Rule:
    return lambda config: {key: [int(kind == "sparse") for kind in config["mlp_layer_types"]]}


def _theta(key: str, kind: str | None = None) -> Rule:
    """Restate the rotary base at the top level, from one kind of layer if each has its own."""
    return lambda config: {key: (config["rope_parameters"][kind] if kind else config["rope_parameters"])["rope_theta"]}


def _interval(config: Config) -> Config:
    kinds = [*config["layer_types"], FULL]
    return {"full_attention_interval": next(number for number, kind in enumerate(kinds, 1) if kind != LINEAR)}


def _window_pattern(config: Config) -> Config:
    return {"sliding_window_pattern": "".join("L" if kind == SLIDING else "G" for kind in config["layer_types"])}


def _rotary_dim(config: Config) -> Config:
    return {"rotary_dim": int(config["head_dim"] * config["rope_parameters"].get("partial_rotary_factor", 1))}


def _rotary_share(config: Config) -> Config:
    return {"partial_rotary_factor": config["rope_parameters"].get("partial_rotary_factor", 1.0)}


def _mamba_width(config: Config) -> Config:
    return {"intermediate_size": config["expand"] * config["hidden_size"]}


def _kimi_linear(config: Config) -> Config:
    numbers = list(enumerate(config["layer_types"], 1))
    linear = {
        "kda_layers": [number for number, kind in numbers if kind == LINEAR],
        "full_attn_layers": [number for number, kind in numbers if kind != LINEAR],
        "num_heads": config["linear_num_heads"],
        "head_dim": config["linear_head_dim"],
        "short_conv_kernel_size": config["linear_conv_kernel_dim"],
    }
    return {"linear_attn_config": linear, "mla_use_nope": True}


def _mimo(config: Config) -> Config:
    return {
        "hybrid_layer_pattern": [int(kind == SLIDING) for kind in config["layer_types"]],
        "swa_num_key_value_heads": 2 * config["num_key_value_heads"],
        "partial_rotary_factor": config["rope_parameters"][FULL].get("partial_rotary_factor", 1),
        "add_swa_attention_sink_bias": True,
    }


def _nemotron_pattern(config: Config) -> Config:
    letters = {LINEAR: "M", FULL: "*", "moe": "E", "mlp": "-"}
    return {"hybrid_override_pattern": "".join(letters[kind] for kind in config["layers_block_type"])}


def _merged_patch(config: Config) -> Config:
    return {"model_patch_size": config["patch_size"] * config["pooling_kernel_size"]}


def _minimax_indexer(config: Config) -> Config:
    names = {"num_index_heads": "n_heads", "index_dim": "head_dim", "local_block": "local_blocks"}
    names |= {name: name for name in ("block_size", "topk_blocks")}
    sparse = {f"sparse_{old}": config[f"index_{new}"] for old, new in names.items()}
    layers = [int(kind != FULL) for kind in config["layer_types"]]
    return {"sparse_attention_config": sparse | {"sparse_attention_freq": layers, "sparse_init_block": 0}}


def _cosmos_projector(config: Config) -> Config:
    tower = config["vision_config"]
    widths = {"input_hidden_size": tower["hidden_size"], "out_hidden_size": config["text_config"]["hidden_size"]}
    sizes = {
        "merger_intermediate_size": config["projector_hidden_size"],
        "spatial_merge_size": tower["spatial_merge_size"],
    }
    return {"projector_config": widths | sizes}


def _molmo_tower(config: Config) -> Config:
    names = {"image_default_input_size": "image_size", "image_patch_size": "patch_size"}
    tower = config["vision_config"]
    return {"vit_config": tower | _copies(**names, image_num_pos="num_position_embeddings")(tower)}


def _minimax_tower(config: Config) -> Config:
    sizes = {key: config[key] for key in ("spatial_merge_size", "temporal_patch_size")}
    return {"img_token_compression_config": sizes, "vision_segment_max_frames": 4}


def _step3p5(config: Config) -> Config:
    rotary = [config["rope_parameters"][kind] for kind in config["layer_types"]]
    sparse = (str(layer) for layer, kind in enumerate(config["mlp_layer_types"]) if kind == "sparse")
    heads = config["num_sliding_attention_heads"], config["num_key_value_heads"]
    return {
        "moe_layers_enum": ",".join(sparse),
        "rope_theta": [each["rope_theta"] for each in rotary],
        "partial_rotary_factors": [each.get("partial_rotary_factor", 1.0) for each in rotary],
        "attention_other_setting": {"num_attention_heads": heads[0], "num_attention_groups": heads[1]},
    } | {key: config[key] or [0.0] * len(rotary) for key in ("swiglu_limits", "swiglu_limits_shared")}


def _compress_ratios(config: Config) -> Config:
    return {"compress_ratios": [config["compress_rates"].get(kind, 0) for kind in config["layer_types"]]}


_SIGMOID = _fixed(scoring_func="sigmoid", topk_method="noaux_tc")
_EVERY_LAYER = _fixed(moe_layer_freq=1)
_LFM2 = _copies(conv_dim="hidden_size", block_dim="hidden_size", block_ff_dim="intermediate_size")
_HY_V4 = _fixed(learnable_sink=True, gated_mla=True, gating_type="elementwise", enable_ihc=True)
_BAILING = (
    _copies(num_experts="n_routed_experts", num_shared_experts="n_shared_experts"),
    _fixed(score_function="sigmoid", moe_router_enable_expert_bias=True, embedding_dropout=0.0, output_dropout=0.0),
    _fixed(use_bias=False, use_qkv_bias=False),
    _theta("rope_theta"),
)
_SWA_AS_FULL = _copies(
    swa_num_attention_heads="num_attention_heads", swa_head_dim="head_dim", swa_v_head_dim="v_head_dim"
)

RULES: dict[str, tuple[Rule, ...]] = {
    "afmoe": (_fixed(score_func="sigmoid", route_norm=True, n_group=1, topk_group=1),),
    **dict.fromkeys(("bert", "roberta", "xlm-roberta"), (_fixed(position_embedding_type="absolute"),)),
    "cosmos3_edge": (_cosmos_projector,),
    "deepseek_v2": (_fixed(scoring_func="softmax"), _EVERY_LAYER),
    **dict.fromkeys(("deepseek_v3", "deepseek_v32", "dots1", "glm_moe_dsa"), (_SIGMOID, _EVERY_LAYER)),
    "deepseek_v4": (_compress_ratios,),
    "ergo": (_head_dim, _theta("rope_theta", SLIDING), _copies(local_attention_window="sliding_window")),
    "exaone": (_copies(activation_function="hidden_act", layer_norm_epsilon="rms_norm_eps"),),
    "exaone4": (_window_pattern,),
    "exaone_moe": (_sparse_flags("is_moe_layer"),),
    "gemma2": (_copies(hidden_act="hidden_activation"),),
    "gemma4_unified_text": (_fixed(hidden_size_per_layer_input=0),),
    "gemma4_vision": (_fixed(default_output_length=70),),
    "gemma4_unified_vision": (_fixed(num_soft_tokens=70), _merged_patch),
    "glm4_moe": (_head_dim,),
    "glm4v_text": (_fixed(attention_bias=True),),
    "glm4v_moe_text": (_head_dim, _fixed(use_qk_norm=False)),
    "glm5_next_text": (_fixed(index_kpool_compress=True, mhc=True), _dense_layers),
    "glm4_moe_lite": (_fixed(topk_method="noaux_tc"), _dense_layers, _EVERY_LAYER),
    "gpt_bigcode": (lambda config: {"num_key_value_heads": 1 if config["multi_query"] else config["n_head"]},),
    "hunyuan_v1_dense": (_fixed(use_qk_norm=True),),
    "hunyuan_v1_moe": (
        _fixed(use_qk_norm=True, use_mixed_mlp_moe=True, num_shared_expert=1),
        _copies(moe_intermediate_size="intermediate_size"),
    ),
    "hy_v3": (_fixed(route_norm=True, qk_norm=True), _copies(expert_hidden_dim="moe_intermediate_size"), _dense_layers),
    **dict.fromkeys(("hy_v4", "hy_v4_vl_text"), (_HY_V4,)),
    "hy_v4_vl_vision": (_fixed(projector_type="rmsnorm_mlp_adapter"),),
    "kimi_linear": (_kimi_linear, _dense_layers),
    **dict.fromkeys(("lfm2", "lfm2_moe"), (_LFM2,)),
    "lfm3_vl": (
        _fixed(projector_layer_norm_eps=1e-6),
        lambda config: {"downsample_factor": config["vision_config"]["spatial_merge_size"]},
    ),
    "longcat_flash": (
        _fixed(mla_scale_q_lora=True, mla_scale_kv_lora=True, zero_expert_type="identity"),
        _theta("rope_theta"),
    ),
    "mamba2": (_mamba_width, _fixed(rms_norm=True)),
    "mellum": (_copies(num_experts="num_local_experts"),),
    "mimo_v2_flash": (
        *(_mimo, _SWA_AS_FULL, _SIGMOID, _sparse_flags("moe_layer_freq")),
        *(_theta("rope_theta", FULL), _theta("swa_rope_theta", SLIDING), _fixed(rope_parameters=None)),
        _copies(sliding_window_size="sliding_window", layernorm_epsilon="rms_norm_eps"),
    ),
    "minicpmv4_7": (_fixed(mrope_mode="canvas"),),
    "minimax_m2": (_fixed(scoring_func="sigmoid", use_routing_bias=True, use_qk_norm=True), _rotary_dim),
    "minimax_m3_vl_text": (
        _fixed(scoring_func="sigmoid", use_routing_bias=True, use_qk_norm=True, qk_norm_type="per_head"),
        _fixed(use_gemma_norm=True, hidden_act="swigluoai", n_shared_experts=1),
        *(_sparse_flags("moe_layer_freq"), _minimax_indexer, _rotary_dim),
    ),
    "minimax_m3_vl_vision": (_fixed(position_embedding_type="rope", rope_mode="3d"), _minimax_tower),
    "molmo2": (_molmo_tower,),
    "molmo2_adapter": (_copies(vit_layers="vision_feature_layer"), _fixed(pooling_attention_mask=True)),
    "molmo2_text": (
        _copies(qkv_bias="attention_bias", layer_norm_eps="rms_norm_eps"),
        *(_theta("rope_theta"), _fixed(use_qk_norm=True)),
    ),
    "moss_transcribe_diarize_audio": (_fixed(scale_embedding=False),),
    "muse_spark_text": (_fixed(num_shared_experts=0),),
    "nemotron_h": (_nemotron_pattern, _copies(mamba_n_groups="n_groups")),
    "paddleocr_vl": (_fixed(rope_is_neox_style=True),),
    "paddleocr_vl_vision": (_fixed(tokens_per_second=2),),
    "param2moe": _BAILING,
    "qianfan_ocr": (
        _fixed(min_dynamic_patch=1, max_dynamic_patch=4, dynamic_image_size=True, use_thumbnail=True),
        _fixed(ps_version="v2"),
        lambda config: {"force_image_size": config["vision_config"]["image_size"][0]},
        _copies(select_layer="vision_feature_layer"),
    ),
    "qwen4_exp_text": (_interval, _rotary_share),
    "qwen2_vl_vision": (_copies(in_chans="in_channels"),),
    **dict.fromkeys(("qwen3_next", "qwen3_5_text", "qwen3_5_moe_text"), (_interval,)),
    **dict.fromkeys(
        ("qwen3_5_vision", "qwen3_5_moe_vision", "qwen4_exp_vision"), (_fixed(deepstack_visual_indexes=[]),)
    ),
    "qwen3_omni_moe_vision_encoder": (_fixed(apply_vit_abs_pos_embed=True),),
    "qwen3_vl_moe_text": (_fixed(norm_topk_prob=True),),
    **dict.fromkeys(("sarvam_mla", "sarvam_moe"), _BAILING),
    "step3p5": (
        _step3p5,
        _copies(num_attention_groups="num_key_value_heads"),
        _copies(moe_num_experts="n_routed_experts", moe_top_k="num_experts_per_tok"),
        _fixed(use_head_wise_attn_gate=True, use_moe_router_bias=True, need_fp32_gate=True, norm_expert_weight=True),
        _fixed(yarn_only_types=[], rope_parameters=None, architectures=["Step3p5ForCausalLM"]),
    ),
    "step3p5_vision": (
        _copies(width="hidden_size", layers="num_hidden_layers", heads="num_attention_heads"),
        _copies(ls_init_value="layer_scale_init_value", output_dim="hidden_size"),
        _fixed(use_cls_token=False, use_ln_pre=True, use_ln_post=False, use_abs_posemb=True, use_rope2d=True),
    ),
}
"""The rules for a section of config.json, by that section's model type."""


def keys_of(section: Config) -> Config:
    """Return the published keys for one section of a config that transformers saved."""
    return {key: value for rule in RULES.get(section.get("model_type", ""), ()) for key, value in rule(section).items()}


def add_keys(config: Config, given: Config) -> None:
    """Add the published keys to every section of `config`. A value in `given` wins. None leaves a key out."""
    for key, section in config.items():
        if isinstance(section, dict) and "model_type" in section:
            add_keys(section, given.get(key) or {})
    for key, value in keys_of(config).items():
        if given.get(key, value) is None:
            config.pop(key, None)
        elif key not in given:
            config[key] = value
        else:
            config.setdefault(key, given[key])  # saving leaves out a key that the config class consumed
