model:
  tiny: mimo_v2_flash
  config: {sliding_window: 256, rope_theta: null}
engines: [vllm]
dtype: float32
inputs:
- token_ids: [452, 419, 289, 227, 324, 283]
decode_steps: 0
effort: quick
paths: []
