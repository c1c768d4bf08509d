model: {tiny: deepseek_v3, config: {rope_interleave: false}}
engines: [vllm]
paths: []
expect:
  - engine: vllm
    versions: "<=0.35.0"
    location: "model.layers.*.self_attn"
    reason: Always treats the rotary pairs as interleaved.
