model:
  tiny: llama4_text
  config: {attention_bias: true}
engines: [sglang]
dtype: bfloat16
inputs:
- token_ids: [452, 419]
decode_steps: 0
effort: quick
paths: []
