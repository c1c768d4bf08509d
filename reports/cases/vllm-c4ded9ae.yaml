model:
  tiny: minicpmv4_6
  config:
    text_config: {attention_bias: true}
engines: [vllm]
dtype: float16
inputs:
- token_ids: [452, 419]
decode_steps: 0
modalities: [text, image]
effort: quick
paths: []
