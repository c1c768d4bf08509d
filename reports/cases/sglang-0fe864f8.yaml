model:
  tiny: cohere
  config:
    rope_parameters: {rope_theta: 500000.0, rope_type: dynamic, factor: 4.0}
engines: [sglang]
dtype: float32
inputs:
- token_ids: [452, 419, 289, 227, 324, 283, 428, 244]
decode_steps: 0
effort: quick
paths: []
