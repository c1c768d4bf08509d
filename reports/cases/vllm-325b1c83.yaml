model:
  tiny: mimo_v2_flash
  config: {sliding_window: 256, hybrid_layer_pattern: null}
engines: [vllm]
dtype: float32
inputs:
- token_ids: [452, 419]
decode_steps: 0
effort: quick
paths: []
