# torch raises inside difftest's CPU substitute for the experts' kernel.
model: {tiny: mixtral, config: {num_hidden_layers: 1}}
dtype: float32
engines:
  vllm: {patch: "patches.py:narrow_the_experts"}
inputs:
  - {name: ids, token_ids: [20, 21, 22, 23, 24, 25, 26, 27, 28, 29]}
decode_steps: 1
paths: []
