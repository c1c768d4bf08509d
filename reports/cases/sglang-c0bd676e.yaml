model:
  tiny: granite
  config:
    rope_parameters: {rope_theta: 10000.0, rope_type: proportional, partial_rotary_factor: 0.5}
engines: [sglang]
dtype: float32
inputs:
- token_ids: [452, 419, 289, 227, 324, 283, 428, 244, 311]
decode_steps: 0
effort: quick
paths: []
