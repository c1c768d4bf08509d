"""The faults, and the location that each must be reported at.

The list was fixed before any fault was scored. Do not adjust it to fit a result.
"""

from __future__ import annotations

import json
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from difftest.findings import Stage

ENGINES = ("vllm", "sglang")
DTYPES = ("float32", "bfloat16")

MODELS: dict[str, dict[str, Any]] = {
    "qwen3": {"num_hidden_layers": 3, "rms_norm_eps": 1e-5, "rope_theta": 100_000.0},
    "mixtral": {"num_hidden_layers": 2},
    "deepseek_v3": {"num_hidden_layers": 2, "first_k_dense_replace": 1},
    "lfm2": {},
    "qwen3_next": {},
    "llava": {},
    "whisper": {},
    "qwen2_5_vl": {},
    "bert:embed": {},
    "bert:score": {},
}
"""Model type, with any task after a colon -> the config of its tiny checkpoint."""


@dataclass(frozen=True)
class Fault:
    name: str
    stage: Stage
    """The stage of the fault. Only processor faults, which have no module, must be reported at their stage."""
    module: str | None
    """The module that the first divergence must name, either directly or through one of its tensors."""
    what: str
    model: str = "qwen3"
    args: dict[str, dict[str, Any]] = field(default_factory=dict)
    """The arguments that plant the fault, by engine, which difftest does not see. If there are none, the function
    `name` in `planted` or `tokenizers` plants it."""
    engines: tuple[str, ...] = ENGINES
    dtypes: tuple[str, ...] = DTYPES
    raises: bool = False
    """Whether the fault raises in a running engine. Otherwise only a load-stage fault may crash the engine."""
    parallel: str | None = None
    """The kind of parallelism that it needs, at size 2. Its function is then in `planted.parallel`."""
    lora: str | None = None
    """The entry of `LORA_KEYS` that it needs. Its function is then in `planted.lora`."""
    speculative: str | None = None
    """The entry of `SPECULATIVE_ARGS` that it needs. Its function is then in `planted.speculation`."""
    source: str | None = None
    """The module of `planted` that has its function, if nothing above tells. "reload" needs a live update."""
    code: str | None = None
    """The code that the first divergence must have."""

    @property
    def layer(self) -> int | None:
        return next((int(part) for part in (self.module or "").split(".") if part.isdigit()), None)


def _misread(**config: Any) -> dict[str, dict[str, Any]]:
    return {"vllm": {"hf_overrides": config}, "sglang": {"json_model_override_args": json.dumps(config)}}


_BLOCK, _HEAD = "model.layers.1", "lm_head"
_ATTENTION, _MLP, _NORM = f"{_BLOCK}.self_attn", f"{_BLOCK}.mlp", f"{_BLOCK}.input_layernorm"
_ROTARY = "model.layers.0.self_attn"  # all layers share one table
_FIRST_MLP, _CONV = "model.layers.0.mlp", "model.layers.0.conv"
_TOO_WIDE, _TIED = _misread(intermediate_size=4096), _misread(tie_word_embeddings=True)
_GATED_DELTA, _O = "model.layers.0.linear_attn", Stage.OUTPUT
_CROSS, _ENCODER = "model.decoder.layers.1.encoder_attn", "model.encoder.layers.1.self_attn"
_AUDIO = partial(Fault, model="whisper", source="audio")
# SGLang has both of these faults with nothing planted.
_VIDEO = partial(Fault, model="qwen2_5_vl", source="video", code="frame-rate", engines=("vllm",))
_EMBEDS = partial(Fault, model="bert:embed", source="pooling", engines=("vllm",))
_SCORES, _BERT = partial(Fault, model="bert:score", source="pooling"), "bert.encoder.layer.1.attention"
_FLOAT32 = ("float32",)
_OTHER_MEAN = {"vllm": {"mm_processor_kwargs": {"image_mean": [0.4, 0.4, 0.4]}}}

PARALLEL_ARGS: dict[str, dict[str, dict[str, Any]]] = {
    "pipeline": {"vllm": {"pipeline_parallel_size": 2}, "sglang": {"pp_size": 2}},
    "expert": {
        "vllm": {"tensor_parallel_size": 2, "enable_expert_parallel": True},
        "sglang": {"tp_size": 2, "ep_size": 2},
    },
    "data": {"vllm": {"data_parallel_size": 2}, "sglang": {"dp_size": 2}},
}
"""The engines' own arguments for each kind of parallelism. The clean runs use the case's keys instead."""
_STAGES, _EXPERTS, _REPLICAS = (partial(Fault, model="mixtral", parallel=kind) for kind in PARALLEL_ARGS)

_CHAIN = {"speculative_num_steps": 3, "speculative_eagle_topk": 1, "speculative_num_draft_tokens": 4}
_NGRAM = {"speculative_algorithm": "NGRAM", "speculative_num_draft_tokens": 4}
SPECULATIVE_ARGS: dict[str, dict[str, dict[str, Any]]] = {
    name: {"vllm": {"speculative_config": {"method": method, "num_speculative_tokens": 3}}, "sglang": args}
    for name, method, args in (
        ("ngram", "ngram", _NGRAM | {"speculative_ngram_max_bfs_breadth": 1}),
        ("tree", "ngram", _NGRAM),
        ("draft", "draft_model", _CHAIN | {"speculative_algorithm": "STANDALONE"}),
        ("eagle", "eagle", _CHAIN | {"speculative_algorithm": "EAGLE"}),
    )
}
"""The engines' own arguments for three drafts. The clean runs use the case's key instead."""
_NGRAMS, _DRAFT, _EAGLE = (partial(Fault, speculative=name) for name in ("ngram", "draft", "eagle"))
_TREE = partial(Fault, speculative="tree", engines=("sglang",))  # vLLM's drafts are a chain
_NOT_ROLLED_BACK = "Speculation: the state after the last draft is kept"

LORA = [{"tiny": {}}, {"tiny": {"r": 4, "lora_alpha": 12}}]
LORA_KEYS: dict[str, dict[str, Any]] = {
    "two": {"lora": LORA},
    "ranks": {"lora": LORA, "tensor_parallel": 2},
    "head": {"lora": [{"tiny": {"target_modules": ["q_proj", "v_proj", "lm_head"]}}]},
    "three": {"lora": [*LORA, {"tiny": {"r": 16}}]},
}
"""The case's keys for each set of adapters."""
_LORA, _LORA_RANKS, _LORA_HEAD, _LORA_THREE = (partial(Fault, lora=name) for name in LORA_KEYS)
_UPDATE, _SKIPPED, _STALE_CACHE = partial(Fault, source="reload"), "skipped-update", "stale-prefix-cache"

_P, _L, _S, _W = Stage.PROCESSOR, Stage.LOAD, Stage.SETTINGS, Stage.WEIGHTS
_A, _C, _G = Stage.ACTIVATIONS, Stage.CACHE, Stage.LOGITS

FAULTS = (
    Fault("no_first_token", _P, None, "The tokenizer adds no BOS token"),
    Fault("spaces_merged", _P, None, "The tokenizer merges runs of spaces"),
    Fault("no_generation_prompt", _P, None, "The chat template leaves out the assistant's turn"),
    Fault("image_mean", _P, None, "Pixels are centred on 0.4", "llava", _OTHER_MEAN, ("vllm",)),
    # SGLang pads the tensors with zeros, and so computes the right function.
    Fault("mlp_too_wide", _L, _FIRST_MLP, "The MLP is built too wide to load", args=_TOO_WIDE, engines=("vllm",)),
    Fault("repacking_raises", _L, _MLP, "Repacking down_proj asks for a scale that it lacks"),
    Fault("attention_scale", _S, _ATTENTION, "Attention scale x1.1"),
    Fault("gelu_for_silu", _S, _MLP, "GELU for SiLU"),
    Fault("norm_epsilon", _S, _NORM, "Norm epsilon 1e-6 for 1e-5"),
    Fault("rotary_base", _S, _ROTARY, "Rotary base 1e4 for 1e5"),
    Fault("rotary_table_rounded", _S, _ROTARY, "Rotary table rounded to bfloat16", dtypes=_FLOAT32),
    Fault("frequencies_rounded", _S, _ROTARY, "Rotary inv_freq rounded to bfloat16"),
    Fault("rotary_pairs", _S, _ROTARY, "Rotary pairs are neighbours, not halves"),
    Fault("stray_window", _S, _ATTENTION, "A window of 32 on a full-attention layer"),
    Fault("stray_soft_cap", _S, _ATTENTION, "Attention scores capped at 50"),
    Fault("not_renormalised", _S, _MLP, "Expert weights are not renormalised", "mixtral"),
    Fault("stray_logit_cap", _S, _HEAD, "Logits capped at 30"),
    Fault("down_proj_scaled", _W, _MLP, "down_proj's weight x1.02"),
    Fault("down_proj_fp8", _W, _MLP, "down_proj's weight through FP8"),
    Fault("gate_and_up_swapped", _W, _MLP, "gate_proj and up_proj swapped in the fused tensor"),
    Fault("key_and_value_swapped", _W, _ATTENTION, "k_proj and v_proj swapped in the fused tensor"),
    Fault("norm_left_at_one", _W, _NORM, "A norm's weight is left at 1"),
    Fault("unused_embedding_zeroed", _W, "model.embed_tokens", "The embedding of the last token id is zero"),
    Fault("expert_weight_scaled", _W, _MLP, "One expert's down projection x1.25", "mixtral"),
    Fault("mlp_cut_short", _W, _FIRST_MLP, "The loader takes part of the MLP", args=_misread(intermediate_size=64)),
    # vLLM detects that the checkpoint's head differs, and unties it again.
    Fault("head_tied", _W, _HEAD, "An untied head is tied", args=_TIED, engines=("sglang",)),
    Fault("down_proj_kernel_scaled", _A, _MLP, "down_proj's result x1.02, with the right weight"),
    Fault("down_proj_input_fp8", _A, _MLP, "down_proj's input through FP8"),
    Fault("norm_kernel_epsilon", _A, _NORM, "A norm's kernel uses 1e-6, while its module says 1e-5"),
    Fault("head_zeroed", _A, _ATTENTION, "One attention head gives zeros"),
    Fault("branch_scaled", _A, _BLOCK, "The attention branch x1.05 in the residual add"),
    Fault("embeddings_scaled", _A, "model.embed_tokens", "Embeddings x1.05"),
    Fault("final_norm_scaled", _A, "model.norm", "The final norm's result x1.02"),
    Fault("one_token_scaled", _A, _MLP, "One token: the MLP's result x1.1 at position 40"),
    Fault("one_token_nan", _A, _ATTENTION, "One token: a NaN in attention's result at position 40"),
    Fault("decode_attention_scale", _A, _ATTENTION, "Decode only: attention scale x1.1"),
    Fault("decode_position", _A, _ATTENTION, "Decode only: rotary positions one too high"),
    Fault("decode_raises", _A, _MLP, "Decode only: down_proj is given the wrong width, and raises", raises=True),
    Fault("chunk_positions", _A, _ATTENTION, "Later chunks only: rotary positions start again at 0"),
    Fault("chunk_first_row", _A, _ATTENTION, "Later chunks only: the first row is a copy of the second"),
    Fault("prefix_positions", _A, _ATTENTION, "Prefix hit only: rotary positions one too low"),
    Fault("prefix_output_scaled", _A, _ATTENTION, "Prefix hit only: attention's result x1.05"),
    Fault("batch_leak", _A, _ATTENTION, "Batch only: a request's first row takes 10% of its neighbour's last"),
    Fault("lone_token_zeroed", _A, _ATTENTION, "One-token prompt only: attention gives zeros"),
    Fault("expert_result_scaled", _A, _MLP, "One expert's result x1.25, with the right weights", "mixtral"),
    Fault("experts_swapped", _A, _MLP, "The router's ids for two experts are swapped", "mixtral"),
    Fault("one_token_misrouted", _A, _MLP, "One token: its second expert is dropped at position 40", "mixtral"),
    Fault("routed_scale_twice", _A, _MLP, "The routed scale is applied twice", "deepseek_v3"),
    Fault("correction_bias_ignored", _A, _MLP, "The router ignores its correction bias", "deepseek_v3"),
    Fault("shared_expert_dropped", _A, _MLP, "The shared expert gives zeros", "deepseek_v3"),
    Fault("cached_keys_fp8", _C, _ATTENTION, "Keys go through FP8 once they are cached"),
    Fault("cached_values_scaled", _C, _ATTENTION, "Cached values x1.05"),
    Fault("cached_value_lost", _C, _ATTENTION, "One token: the value at position 40 is not kept"),
    Fault("decode_keys_lost", _C, _ATTENTION, "Decode only: new keys are not kept"),
    Fault("cached_row_overwritten", _C, _ATTENTION, "Decode only: a step overwrites the row before its own"),
    Fault("conv_state_not_carried", _C, _CONV, "Later chunks only: the conv state starts from zero", "lfm2"),
    Fault("conv_state_frozen", _C, _CONV, "Decode only: the conv state is not updated", "lfm2"),
    Fault("conv_state_fp8", _C, _CONV, "The conv state goes through FP8 after prefill", "lfm2"),
    Fault("logits_scaled", _G, _HEAD, "Logits x1.05"),
    Fault("logits_rounded", _G, _HEAD, "Logits rounded to bfloat16", dtypes=_FLOAT32),
    Fault("one_logit_raised", _G, _HEAD, "One token id's logit +1"),
    Fault("last_logits_zeroed", _G, _HEAD, "The last 8 ids are taken for padding, and get logit 0"),
    _DRAFT("rejected_draft_kept", _C, _ATTENTION, "Speculation: a rejected draft stays cached", code="cache-value"),
    _NGRAMS("state_not_rolled_back", _C, _CONV, _NOT_ROLLED_BACK, "lfm2", code="cache-conv"),
    _NGRAMS("recurrent_state_not_rolled_back", _C, _GATED_DELTA, _NOT_ROLLED_BACK, "qwen3_next", dtypes=("bfloat16",)),
    _EAGLE("draft_positions_frozen", _A, _ATTENTION, "Speculation: every draft has its request's last position"),
    _TREE("accepted_rows_not_moved", _C, _ROTARY, "Speculation: a tree's accepted rows are not moved in the cache"),
    _TREE("siblings_see_each_other", _A, _ATTENTION, "Speculation: a tree is verified under a causal mask"),
    _EAGLE("close_draft_accepted", _O, None, "Speculation: a close second is accepted", code="chosen-token"),
    _NGRAMS(
        "sampled_draft_unchecked", _O, None, "Speculation: sampling accepts any possible draft", code="distribution"
    ),
    _NGRAMS("verified_greedily", _O, None, "Speculation: the verifier ignores the temperature", engines=("vllm",)),
    _EAGLE("drafter_tensor_skipped", _W, "drafter.fc", "Speculation: the drafter's fc is not loaded"),
    _AUDIO("mel_filters_htk", Stage.PROCESSOR, None, "Audio: mel filters on the HTK scale", code="audio-features"),
    _AUDIO("resampled_without_filter", Stage.PROCESSOR, None, "Audio: resampling is linear", code="waveform"),
    _AUDIO(
        "frames_of_neighbour", _C, _CROSS, "Audio: a request gets the next one's encoder output", code="cache-cross-key"
    ),
    _AUDIO("encoder_attention_halved", _A, _ENCODER, "Audio: the encoder attends within each half of its window"),
    _VIDEO("frame_rate_doubled", _P, None, "Video: the decoder reports twice the frame rate"),
    _VIDEO("frame_interval_assumed", _P, None, "Video: the processor assumes 24 frames a second"),
    _EMBEDS("cls_for_mean", _G, "pooler", "Pooling: the CLS vector for the mean", code="pooled-output"),
    _SCORES("encoder_is_causal", _A, _BERT, "Pooling: a causal mask in one layer of an encoder"),
    _SCORES("token_types_dropped", _A, "bert.embeddings", "Pooling: a pair's token types are dropped"),
    _SCORES("pooler_without_tanh", _G, "classifier", "Pooling: the head leaves out its tanh", code="pooled-output"),
    _LORA("adapter_of_neighbour", _A, "model.layers.0.self_attn", "LoRA: a request gets the next one's adapter"),
    _LORA("adapter_of_last_step", _A, _ROTARY, "LoRA: equal steps keep the mapping", engines=("vllm",)),
    _LORA("adapter_lost_in_decode", _A, _MLP, "LoRA: in decode, down_proj runs without its adapter"),
    _LORA("adapters_share_cache", _C, None, "LoRA: the prefix cache ignores the adapter", code="wrong-prefix-hit"),
    _LORA("adapter_scaled", _W, _MLP, "LoRA: down_proj's update x1.05", code="lora-scale"),
    _LORA("adapter_tensor_dropped", _W, _ATTENTION, "LoRA: v_proj's lora_B is not loaded", code="lora-dropped"),
    _LORA("adapter_parts_swapped", _W, _MLP, "LoRA: gate_proj and up_proj swap their lora_B", code="lora-changed"),
    _LORA("adapter_finds_base_cache", _C, None, "LoRA: an adapter hits the base's prefix", code="wrong-prefix-hit"),
    _LORA_RANKS("adapter_lost_on_one_rank", _A, _MLP, "LoRA: on rank 1, down_proj runs without its adapter"),
    _LORA_HEAD("adapter_lost_in_head", _G, _HEAD, "LoRA: the head's update x0.5 in a step of one row"),
    _LORA_THREE("adapter_reloaded_wrongly", _W, _MLP, "LoRA: after an eviction, down_proj's update x1.25"),
    _UPDATE("update_skips_tensor", _W, _MLP, "Reload: down_proj is not updated", code=_SKIPPED),
    _UPDATE("update_skips_fused_part", _W, _ATTENTION, "Reload: k_proj is not updated", code=_SKIPPED),
    _UPDATE("update_skips_norm", _W, _NORM, "Reload: a norm is not updated", code=_SKIPPED),
    _UPDATE("update_through_fp8", _W, _MLP, "Reload: down_proj is sent as FP8", code="wrong-update"),
    _UPDATE("absorbed_matrices_stale", _W, _ATTENTION, "Reload: MLA's absorbed matrices are kept", "deepseek_v3"),
    _UPDATE("prefix_cache_survives", _C, None, "Reload: the prefix cache is kept", code=_STALE_CACHE),
    _UPDATE("rotary_table_lost_in_sleep", _W, None, "Sleep: the rotary table is lost", code="lost-in-sleep"),
    _STAGES("stage_drops_residual", _A, _BLOCK, "Pipeline: the second stage drops the residual"),
    _STAGES("stage_receives_bfloat16", _A, _BLOCK, "Pipeline: tensors are sent as bfloat16", dtypes=_FLOAT32),
    _STAGES("stage_shifts_rows", _A, _BLOCK, "Pipeline: a step of 2 to 4 rows arrives shifted by one row"),
    _STAGES("last_stage_values_scaled", _C, _ATTENTION, "Pipeline: the last stage's cached values x1.05"),
    _EXPERTS("expert_on_wrong_rank", _W, _MLP, "Expert parallel: two experts are each run on the other's rank"),
    _EXPERTS("foreign_experts_not_masked", _A, _MLP, "Expert parallel: rank 1 also runs rank 0's tokens"),
    _EXPERTS("expert_rank_silent", _A, _MLP, "Expert parallel: rank 1's experts give zeros"),
    _REPLICAS("replica_weight_scaled", _W, _ATTENTION, "Data parallel: replica 1's o_proj weight x1.02"),
    _REPLICAS("replica_decode_scaled", _A, _ATTENTION, "Data parallel: replica 1's attention x1.1 in a one-row step"),
    _REPLICAS("replica_values_scaled", _C, _ATTENTION, "Data parallel: replica 1's cached values x1.05"),
    # Only vLLM's replicas share their experts.
    _REPLICAS("replica_gets_others_rows", _A, _FIRST_MLP, "Data parallel: replica 1 gets 0's rows", engines=("vllm",)),
)
