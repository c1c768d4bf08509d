model:
  tiny: cosmos3_edge
  config:
    text_config: {hidden_act: gelu}
engines: [vllm]
dtype: float32
inputs:
- token_ids: [452, 419]
decode_steps: 0
modalities: [text, image]
effort: quick
paths: []
