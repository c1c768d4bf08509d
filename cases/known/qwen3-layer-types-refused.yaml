model:
  tiny: qwen3
  config: {use_sliding_window: true, sliding_window: 8, layer_types: [full_attention, sliding_attention]}
engines: [sglang]
paths: []
expect:
  - engine: sglang
    versions: "<=1.0.1"
    stage: load
    code: exception
    message: layer_types puts layers [1] in the wrong KV pool
    reason: Refuses a sliding layer that its model code does not build.
