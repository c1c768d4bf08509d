model:
  tiny: gpt_bigcode
  config: {scale_attn_weights: false}
engines: [sglang]
dtype: float32
inputs:
- token_ids: [452, 419, 289]
decode_steps: 0
effort: quick
paths: []
