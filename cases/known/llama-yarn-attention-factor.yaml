model:
  tiny: llama
  config:
    rope_parameters: {rope_type: yarn, rope_theta: 10000.0, factor: 8.0, original_max_position_embeddings: 64, attention_factor: 1.5}
engines: [sglang]
paths: []
expect:
  - engine: sglang
    versions: "<=1.0.1"
    location: "model.layers.*.self_attn"
    reason: Drops an explicit attention_factor.
