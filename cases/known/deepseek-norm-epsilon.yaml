model: {tiny: deepseek_v3, config: {rms_norm_eps: 0.01}}
paths: []
expect:
  - engine: vllm
    versions: "<=0.35.0"
    location: "model.layers.*.self_attn"
    reason: transformers leaves the two latent norms at 1e-6.
  - engine: sglang
    versions: "<=1.0.1"
    location: "model.layers.*.self_attn"
    reason: transformers leaves the two latent norms at 1e-6.
