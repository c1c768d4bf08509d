model:
  tiny: gemma3
  config: {tie_word_embeddings: false}
engines:
  sglang:
    args: {enable_multimodal: true}
dtype: float32
inputs:
- token_ids: [452, 419]
decode_steps: 0
modalities: [text, image]
effort: quick
paths: []
