# Experts that no token reaches, and a router that chooses wrongly in the second layer.
model: {tiny: mixtral, config: {num_hidden_layers: 2, num_local_experts: 32}}
dtype: bfloat16
engines:
  vllm: {patch: "patches.py:roll_the_router"}
inputs:
  - {name: ids, token_ids: [20, 21, 22, 23, 24, 25, 26, 27, 28, 29]}
decode_steps: 1
paths: []
