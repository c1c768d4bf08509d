model:
  tiny: falcon_h1
  config:
    time_step_limit: [0.0, 0.05]
engines: [sglang]
dtype: float32
inputs:
- token_ids: [452, 419]
decode_steps: 0
effort: quick
paths: []
