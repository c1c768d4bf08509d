model:
  tiny: qwen3
  config: {sliding_window: 8, use_sliding_window: true}
engines: [vllm]
dtype: float32
inputs:
- token_ids: [452, 419, 289, 227, 324, 283, 428, 244, 311, 352]
decode_steps: 0
effort: quick
paths: []
