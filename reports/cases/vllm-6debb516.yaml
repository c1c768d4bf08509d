model:
  tiny: deepseek_v32
  config:
    mlp_layer_types: [sparse, dense, dense, dense]
engines: [vllm]
dtype: float32
inputs:
- token_ids: [452, 419]
decode_steps: 0
effort: quick
paths: []
