model:
  tiny: step3p7
  config:
    text_config: {query_pre_attn_scalar: 128}
engines: [sglang]
dtype: float32
inputs:
- token_ids: [452, 419, 289]
decode_steps: 0
modalities: [text, image]
effort: quick
paths: []
