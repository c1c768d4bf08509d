model:
  tiny: exaone4
  config:
    layer_types: [full_attention, sliding_attention, sliding_attention, sliding_attention]
engines:
  sglang:
    args: {disable_hybrid_swa_memory: true}
dtype: float32
inputs:
- token_ids: [452, 419, 289, 227, 324, 283]
decode_steps: 0
effort: quick
paths: []
