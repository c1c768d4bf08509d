model:
  tiny: minimax_m3_vl
  config:
    text_config: {use_gemma_norm: null}
engines: [sglang]
dtype: bfloat16
inputs:
- token_ids: [452, 419]
decode_steps: 0
modalities: [text, image]
effort: quick
paths: []
