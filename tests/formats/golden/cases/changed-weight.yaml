# A slice of a fused weight is changed after loading.
model: {tiny: qwen3, config: {num_hidden_layers: 1, attention_bias: false}}
dtype: float32
engines:
  vllm: {patch: "patches.py:scale_the_keys"}
inputs:
  - {name: ids, token_ids: [20, 21, 22, 23, 24, 25, 26, 27, 28, 29]}
decode_steps: 1
paths: []
