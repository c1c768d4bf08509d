# Other loaders: one makes its weights up, and one leaves an attribute unset.
model: {tiny: qwen3, config: {num_hidden_layers: 1}}
dtype: float32
engines:
  dummy: {engine: vllm, args: {load_format: dummy}}
  unset: {engine: vllm, args: {load_format: safetensors}, patch: "patches.py:need_the_default_loader"}
inputs:
  - {name: ids, token_ids: [20, 21, 22, 23, 24, 25, 26, 27, 28, 29]}
decode_steps: 1
paths: []
