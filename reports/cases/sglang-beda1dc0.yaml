model:
  tiny: cohere2_vision
  config: {tie_word_embeddings: false}
engines: [sglang]
dtype: float32
inputs:
- token_ids: [452, 419]
decode_steps: 0
modalities: [text, image]
effort: quick
paths: []
