# The engine has nowhere to load a tensor.
model: {tiny: gemma2, config: {num_hidden_layers: 1, tie_word_embeddings: false}}
dtype: float32
engines: [vllm]
inputs:
  - {name: ids, token_ids: [20, 21, 22, 23, 24, 25, 26, 27, 28, 29]}
decode_steps: 1
paths: []
