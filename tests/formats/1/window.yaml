model: {tiny: mistral, config: {sliding_window: 8, num_hidden_layers: 1}}
engines: [sglang]
inputs:
  - token_ids: [1, 20, 21, 22, 23, 24, 25, 26, 27, 28]
decode_steps: 1
paths: []
