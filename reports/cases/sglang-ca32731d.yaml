model:
  tiny: minimax_m2
  config: {use_routing_bias: null}
engines: [sglang]
dtype: float32
inputs:
- token_ids: [452, 419]
decode_steps: 0
effort: quick
paths: []
