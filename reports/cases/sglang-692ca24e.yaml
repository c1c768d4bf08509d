model:
  tiny: mimo_v2_flash
  config: {routed_scaling_factor: 2.0}
engines:
  sglang:
    args: {trust_remote_code: true}
dtype: float32
inputs:
- token_ids: [452, 419, 289]
decode_steps: 0
effort: quick
paths: []
