# Both engines scale attention, where the config says not to.
model: {tiny: gpt2, config: {n_layer: 1, scale_attn_weights: false}}
dtype: float32
engines: [vllm, sglang]
inputs:
  - {name: ids, token_ids: [20, 21, 22, 23, 24, 25, 26, 27, 28, 29]}
decode_steps: 1
paths: []
