model:
  tiny: deepseek_v3
  config: {moe_layer_freq: null}
engines: [sglang]
dtype: float32
inputs:
- token_ids: [452, 419]
decode_steps: 0
effort: quick
paths: []
