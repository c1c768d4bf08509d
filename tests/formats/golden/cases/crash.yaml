# The engine raises in decode, in a module and with tensors in hand. Another set-up wraps its exception.
model: {tiny: qwen3, config: {num_hidden_layers: 1}}
dtype: float32
engines:
  vllm: {patch: "patches.py:drop_a_column_in_decode"}
  wrapped: {engine: vllm, patch: "patches.py:raise_in_prefill"}
  killed: {engine: vllm, patch: "patches.py:kill_in_decode"}
inputs:
  - {name: ids, token_ids: [20, 21, 22, 23, 24, 25, 26, 27, 28, 29]}
decode_steps: 2
paths: []
