# A match in bfloat16, on every serving path.
model: {tiny: qwen3, config: {num_hidden_layers: 1}}
dtype: bfloat16
engines: [vllm]
inputs:
  - {name: ids, token_ids: [20, 21, 22, 23, 24, 25, 26, 27, 28, 29]}
decode_steps: 1
