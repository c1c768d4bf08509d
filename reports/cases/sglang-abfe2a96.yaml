model:
  tiny: sarvam_mla
  config: {rms_norm_eps: 0.01}
engines:
  sglang:
    args: {trust_remote_code: true}
dtype: float32
inputs:
- token_ids: [452, 419, 289, 227]
decode_steps: 0
effort: quick
paths: []
