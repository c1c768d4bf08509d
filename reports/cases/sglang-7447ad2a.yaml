model:
  tiny: persimmon
  config: {layer_norm_eps: 0.01}
engines: [sglang]
dtype: float32
inputs:
- token_ids: [452, 419]
decode_steps: 0
effort: quick
paths: []
