model: {tiny: cohere, config: {hidden_act: gelu}}
paths: []
expect:
  - engine: vllm
    versions: "<=0.35.0"
    location: "model.layers.*.mlp"
    reason: Always uses SiLU.
  - engine: sglang
    versions: "<=1.0.1"
    location: "model.layers.*.mlp"
    reason: Always uses SiLU.
