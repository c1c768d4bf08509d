model:
  tiny: gemma4_text
  config:
    rope_parameters:
      full_attention: {partial_rotary_factor: 0.5, rope_theta: 1000000.0, rope_type: proportional}
      sliding_attention: {rope_theta: 10000.0, rope_type: default, partial_rotary_factor: 0.5}
engines: [sglang]
dtype: float32
inputs:
- token_ids: [452, 419, 289]
decode_steps: 0
effort: quick
paths: []
