# Run with --served. One set-up is sound, and one is wrong only without difftest's hooks.
model: {tiny: qwen3, config: {num_hidden_layers: 1}}
dtype: float32
engines:
  vllm: {}
  stale: {engine: vllm, patch: "patches.py:scale_only_as_served"}
inputs:
  - {name: ids, token_ids: [20, 21, 22, 23, 24, 25, 26, 27, 28, 29]}
decode_steps: 2
paths: []
