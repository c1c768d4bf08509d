model:
  tiny: gemma2
  config:
    layer_types: [full_attention, sliding_attention]
engines:
  sglang:
    args: {disable_hybrid_swa_memory: true}
dtype: float32
inputs:
- token_ids: [452, 419, 289, 227, 324, 283, 428, 244, 311, 352, 476, 321, 236, 418, 365, 224, 477, 505]
decode_steps: 0
effort: quick
paths: []
