model:
  tiny: qwen4_exp
  config:
    text_config: {attention_bias: true}
engines: [sglang]
dtype: bfloat16
inputs:
- token_ids: [452, 419]
decode_steps: 0
modalities: [text, image]
effort: quick
paths: []
