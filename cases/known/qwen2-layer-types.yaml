model:
  tiny: qwen2
  config: {use_sliding_window: true, sliding_window: 8, layer_types: [full_attention, sliding_attention]}
engines:
  sglang: {args: {disable_hybrid_swa_memory: true}}
paths: []
expect:
  - engine: sglang
    versions: "<=1.0.1"
    location: model.layers.1.self_attn
    reason: Builds all layers without a window.
