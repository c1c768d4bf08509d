model:
  tiny: qwen2_moe
  config:
    sliding_window: 8
    use_sliding_window: true
    layer_types: [sliding_attention, sliding_attention]
engines: [sglang]
dtype: float32
inputs:
- token_ids: [452, 419, 289, 227, 324, 283, 428, 244, 311, 352, 476]
decode_steps: 0
effort: quick
paths: []
