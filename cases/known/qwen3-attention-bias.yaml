model: {tiny: qwen3, config: {attention_bias: true}}
engines: [vllm]
paths: []
expect:
  - engine: vllm
    versions: "<=0.35.0"
    location: "model.layers.*.o_proj.bias"
    reason: Builds o_proj without a bias.
