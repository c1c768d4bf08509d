# A small fault stays within the tolerance, and a large one does not.
model: {tiny: qwen3, config: {num_hidden_layers: 1}}
dtype: float32
engines:
  within: {engine: sglang, patch: "patches.py:nudge_the_mlp"}
  beyond: {engine: sglang, patch: "patches.py:roll_the_logits"}
inputs:
  - {name: ids, token_ids: [20, 21, 22, 23, 24, 25, 26, 27, 28, 29]}
decode_steps: 2
paths: []
tolerance: {kl: 0.01, top1: 0.5}
