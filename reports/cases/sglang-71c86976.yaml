model:
  tiny: llama4_text
  config:
    moe_layers: [3, 0, 1, 2]
engines: [sglang]
dtype: bfloat16
inputs:
- token_ids: [452, 419]
decode_steps: 0
effort: quick
paths: []
