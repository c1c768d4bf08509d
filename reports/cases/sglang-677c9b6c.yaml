model:
  tiny: mimo_v2_flash
  config: {hybrid_layer_pattern: null}
engines:
  sglang:
    args: {trust_remote_code: true}
dtype: float32
inputs:
- token_ids: [452, 419]
decode_steps: 0
effort: quick
paths: []
