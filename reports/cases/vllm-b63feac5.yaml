model:
  tiny: cohere
  config:
    rope_parameters: {rope_theta: 500000.0, rope_type: proportional, partial_rotary_factor: 0.5, factor: 4.0}
engines: [vllm]
dtype: float32
inputs:
- token_ids: [452, 419, 289]
decode_steps: 0
effort: quick
paths: []
