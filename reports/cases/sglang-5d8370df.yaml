model:
  tiny: minimax_m3_vl
  config:
    text_config: {qk_norm_type: null}
engines: [sglang]
dtype: bfloat16
inputs:
- token_ids: [452, 419, 289, 227, 324]
decode_steps: 0
modalities: [text, image]
effort: quick
paths: []
