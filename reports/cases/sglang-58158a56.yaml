model:
  tiny: nemotron_h
  config: {mlp_hidden_act: gelu}
engines: [sglang]
dtype: float32
inputs:
- token_ids: [452, 419]
decode_steps: 0
effort: quick
paths: []
