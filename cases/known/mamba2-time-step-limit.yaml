model: {tiny: mamba2, config: {time_step_limit: [0.0, 0.05]}}
engines: [vllm]
inputs:
  - token_ids: [20, 21, 22, 23]
decode_steps: 1
paths: []
expect:
  - engine: vllm
    versions: "<=0.35.0"
    location: "backbone.layers.*.mixer"
    reason: Does not clamp the time step.
