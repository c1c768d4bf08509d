model:
  tiny: mixtral
  config:
    rope_parameters: {rope_theta: 1000000.0, rope_type: linear, factor: 4.0}
engines: [sglang]
dtype: float32
inputs:
- token_ids: [452, 419, 289, 227]
decode_steps: 0
effort: quick
paths: []
