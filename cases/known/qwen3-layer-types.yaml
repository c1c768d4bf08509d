model:
  tiny: qwen3
  config: {use_sliding_window: true, sliding_window: 8, layer_types: [full_attention, sliding_attention]}
engines:
  vllm:
  one-pool: {engine: sglang, args: {disable_hybrid_swa_memory: true}}
paths: []
expect:
  - engine: vllm
    versions: "<=0.35.0"
    location: model.layers.1.self_attn
    reason: Builds all layers without a window.
  - {engine: one-pool, location: model.layers.1.self_attn, reason: Builds all layers without a window.}
