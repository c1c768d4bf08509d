model:
  tiny: hy_v3
  config: {qk_norm: null}
engines: [sglang]
dtype: float32
inputs:
- token_ids: [452, 419, 289]
decode_steps: 0
effort: quick
paths: []
