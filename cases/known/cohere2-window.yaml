model: {tiny: cohere2}
paths: []
expect:
  - engine: vllm
    versions: "<=0.35.0"
    location: "model.layers.*.self_attn"
    reason: Widens the window by one, on purpose.
  - engine: sglang
    versions: "<=1.0.1"
    location: "model.layers.*.self_attn"
    reason: Attends to one key more than the window.
