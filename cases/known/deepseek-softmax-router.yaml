# What vLLM falls back to when a config has no scoring_func, as one saved by transformers has not.
model: {tiny: deepseek_v3, config: {scoring_func: softmax}}
engines: [vllm]
paths: []
expect:
  - engine: vllm
    versions: "<=0.35.0"
    location: "model.layers.*.mlp"
    reason: transformers always scores by sigmoid.
