model:
  tiny: sarvam_mla
  config: {rope_interleave: false}
engines:
  sglang:
    args: {trust_remote_code: true}
dtype: float32
inputs:
- token_ids: [452, 419, 289]
decode_steps: 0
effort: quick
paths: []
