model:
  tiny: gemma3n_text
  config: {tie_word_embeddings: false}
engines: [vllm]
dtype: float32
inputs:
- token_ids: [452, 419]
decode_steps: 0
effort: quick
paths: []
