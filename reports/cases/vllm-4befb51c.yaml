model:
  tiny: mimo_v2_flash
  config: {sliding_window: 16}
engines: [vllm]
dtype: float32
inputs:
- token_ids: [452, 419, 289, 227, 324, 283, 428, 244, 311, 352, 476, 321, 236, 418, 365, 224, 477]
decode_steps: 0
effort: quick
paths: []
