model:
  tiny: opt
  config: {activation_function: gelu_pytorch_tanh}
engines: [sglang]
dtype: float32
inputs:
- token_ids: [452, 419]
decode_steps: 0
effort: quick
paths: []
