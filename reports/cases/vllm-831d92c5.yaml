model:
  tiny: mamba2
  config:
    time_step_limit: [0.0, 0.05]
engines: [vllm]
dtype: float32
inputs:
- token_ids: [452, 419, 289]
decode_steps: 0
effort: quick
paths: []
