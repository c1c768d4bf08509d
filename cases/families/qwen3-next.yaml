# Gated-delta layers with a recurrent state. Their kernels are interpreted on a CPU, so the input is short.
model: {tiny: qwen3_next}
dtype: bfloat16
inputs:
  - prompt: The tide
decode_steps: 2
paths: []
