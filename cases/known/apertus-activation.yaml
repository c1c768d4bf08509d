model: {tiny: apertus}
dtype: float32
paths: []
expect:
  - engine: vllm
    versions: "<=0.35.0"
    location: "model.layers.*.mlp"
    reason: Stores the activation's parameters in bfloat16, whatever the dtype.
  - engine: sglang
    versions: "<=1.0.1"
    location: "model.layers.*.mlp"
    reason: Its MLP is off by 0.2% in float32.
