model: {tiny: phi3, config: {sliding_window: 8}}
engines: [sglang]
paths: []
expect:
  - engine: sglang
    versions: "<=1.0.1"
    location: "model.layers.*.self_attn"
    reason: Never reads sliding_window.
