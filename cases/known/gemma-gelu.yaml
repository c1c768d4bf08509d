model: {tiny: gemma}
engines: [sglang]
paths: []
expect:
  - engine: sglang
    versions: "<=1.0.1"
    location: "model.layers.*.mlp"
    reason: Uses the exact GELU, where the config asks for the tanh form.
