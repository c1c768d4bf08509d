model:
  tiny: qwen3_5
  config:
    text_config: {attention_bias: true}
engines: [sglang]
dtype: float32
inputs:
- token_ids: [452, 419]
decode_steps: 0
modalities: [text, image]
effort: quick
paths: []
