model:
  tiny: mamba2
  config: {intermediate_size: null}
engines: [sglang]
dtype: float32
inputs:
- token_ids: [452, 419]
decode_steps: 0
effort: quick
paths: []
