model:
  tiny: minimax_m3_vl
  config: {tie_word_embeddings: true}
engines: [sglang]
dtype: bfloat16
inputs:
- token_ids: [452, 419]
decode_steps: 0
modalities: [text, image]
effort: quick
paths: []
