model: {tiny: hunyuan_v1_dense}
engines: [sglang]
inputs: [{token_ids: [130, 131, 132, 133, 134, 135]}]
paths: []
expect:
  - engine: sglang
    versions: "<=1.0.1"
    stage: activations
    location: "model.layers.*.self_attn"
    code: exception
    message: "is invalid for input of size"
    reason: Passes one query row for each head, and RadixAttention drops the rows past the token count as padding.
