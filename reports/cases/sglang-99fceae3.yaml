model:
  tiny: phi3
  config:
    rope_parameters: {partial_rotary_factor: 0.5, rope_theta: 10000.0, rope_type: default}
engines: [sglang]
dtype: float32
inputs:
- token_ids: [452, 419]
decode_steps: 0
effort: quick
paths: []
