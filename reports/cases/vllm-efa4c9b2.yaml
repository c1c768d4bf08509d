model:
  tiny: deepseek_v3
  config: {tie_word_embeddings: true}
engines: [vllm]
dtype: float32
inputs:
- token_ids: [452, 419]
decode_steps: 0
effort: quick
paths: []
