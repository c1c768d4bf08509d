model: {tiny: llama, config: {mlp_bias: true}}
engines: [sglang]
paths: []
expect:
  - engine: sglang
    versions: "<=1.0.1"
    location: "model.layers.*.mlp.*.bias"
    reason: Builds the MLP without biases.
