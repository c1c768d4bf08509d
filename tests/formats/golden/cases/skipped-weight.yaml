# The engine skips lm_head.weight, and uses the embeddings as the head.
model: {tiny: gemma2, config: {num_hidden_layers: 1, tie_word_embeddings: false}}
dtype: float32
engines: [sglang]
inputs:
  - {name: ids, token_ids: [20, 21, 22, 23, 24, 25, 26, 27, 28, 29]}
decode_steps: 1
paths: []
