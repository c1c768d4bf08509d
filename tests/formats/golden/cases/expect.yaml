# A known divergence that one engine shows, and the other does not.
model: {tiny: mistral, config: {num_hidden_layers: 1, sliding_window: 8}}
dtype: float32
engines: [sglang, vllm]
inputs:
  - {name: ids, token_ids: [20, 21, 22, 23, 24, 25, 26, 27, 28, 29]}
decode_steps: 1
paths: []
expect:
  - engine: sglang
    versions: "<=1.0.1"
    stage: settings
    location: "model.layers.*.self_attn"
    reason: Never reads sliding_window.
  - {engine: vllm, location: "model.layers.*.self_attn"}
