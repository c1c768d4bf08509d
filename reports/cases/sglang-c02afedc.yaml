model:
  tiny: minimax_m2
  config: {scoring_func: null}
engines: [sglang]
dtype: float32
inputs:
- token_ids: [452, 419]
decode_steps: 0
effort: quick
paths: []
