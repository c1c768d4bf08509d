model:
  tiny: step3p7
  config:
    text_config: {mlp_bias: true}
engines: [sglang]
dtype: float32
inputs:
- token_ids: [452, 419]
decode_steps: 0
modalities: [text, image]
effort: quick
paths: []
