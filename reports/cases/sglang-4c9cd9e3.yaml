model:
  tiny: glm5_next
  config:
    text_config: {mhc: null}
engines: [sglang]
dtype: float32
inputs:
- token_ids: [452, 419]
decode_steps: 0
modalities: [text, image]
effort: quick
paths: []
