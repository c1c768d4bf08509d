model: {tiny: gpt2, config: {scale_attn_weights: false}}
paths: []
expect:
  - engine: vllm
    versions: "<=0.35.0"
    location: "transformer.h.*.attn"
    reason: Scales attention regardless of scale_attn_weights.
  - engine: sglang
    versions: "<=1.0.1"
    location: "transformer.h.*.attn"
    reason: Scales attention regardless of scale_attn_weights.
