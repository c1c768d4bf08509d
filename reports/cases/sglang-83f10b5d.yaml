model:
  tiny: qwen3_next
  config:
    rope_parameters: {partial_rotary_factor: 0.25, rope_theta: 500.0, rope_type: default}
engines: [sglang]
dtype: float32
inputs:
- token_ids: [452, 419, 289, 227, 324]
decode_steps: 0
effort: quick
paths: []
