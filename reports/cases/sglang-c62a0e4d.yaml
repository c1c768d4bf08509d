model:
  tiny: granitemoehybrid
  config:
    time_step_limit: [0.0, 0.05]
engines: [sglang]
dtype: float32
inputs:
- token_ids: [452, 419, 289]
decode_steps: 0
effort: quick
paths: []
