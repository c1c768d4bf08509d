# vLLM falls back to softmax when a config has no scoring_func, and transformers does not save that key.
model: {tiny: deepseek_v3, config: {scoring_func: null}}
engines: [vllm]
paths: []
expect:
  - engine: vllm
    versions: "<=0.35.0"
    location: "model.layers.*.mlp"
    reason: transformers always scores by sigmoid.
