model:
  tiny: phi
  config:
    num_key_value_heads: 4
    rope_parameters: {partial_rotary_factor: 0.5, rope_theta: 10000.0, rope_type: linear, factor: 4.0}
engines: [sglang]
dtype: float32
inputs:
- token_ids: [452, 419]
decode_steps: 0
effort: quick
paths: []
