model:
  tiny: llama4
  config:
    text_config: {attention_bias: true}
engines:
  sglang:
    args: {enable_multimodal: true}
dtype: bfloat16
inputs:
- token_ids: [452, 419]
decode_steps: 0
modalities: [text, image]
effort: quick
paths: []
