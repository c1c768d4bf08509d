model:
  tiny: deepseek_v32
  config:
    mlp_layer_types: [sparse, dense, dense, dense]
engines: [sglang]
dtype: float32
inputs:
- token_ids: [452, 419]
decode_steps: 0
effort: quick
paths: []
