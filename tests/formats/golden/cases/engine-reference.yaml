# An engine is the reference.
model: {tiny: qwen3, config: {num_hidden_layers: 1}}
dtype: float32
engines:
  sglang: {patch: "patches.py:scale_the_mlp"}
inputs:
  - {name: ids, token_ids: [20, 21, 22, 23, 24, 25, 26, 27, 28, 29]}
decode_steps: 1
paths: []
reference: {engine: vllm}
