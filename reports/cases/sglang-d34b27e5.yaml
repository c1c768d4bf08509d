model:
  tiny: olmoe
  config: {num_key_value_heads: 4, hidden_act: gelu}
engines: [sglang]
dtype: float32
inputs:
- token_ids: [452, 419]
decode_steps: 0
effort: quick
paths: []
