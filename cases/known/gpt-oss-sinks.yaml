model: {tiny: gpt_oss}
dtype: float32
expect:
  - engine: sglang
    versions: "<=1.0.1"
    location: "model.layers.*.self_attn.sinks"
    reason: Stores the attention sinks in bfloat16, whatever the dtype.
