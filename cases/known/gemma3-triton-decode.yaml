# The Triton kernels are interpreted on a CPU, so the input is short.
model: {tiny: gemma3_text, config: {sliding_window: 8}}
engines:
  sglang: {args: {attention_backend: triton}}
inputs:
  - token_ids: [1, 20, 21, 22, 23, 24, 25, 26, 27, 28]
decode_steps: 1
paths: []
expect:
  - engine: sglang
    versions: "<=1.0.1"
    location: "model.layers.*.self_attn"
    reason: In decode, the Triton backend attends to one key fewer than the window.
