model:
  tiny: glm4_moe_lite
  config: {first_k_dense_replace: null}
engines: [sglang]
dtype: float32
inputs:
- token_ids: [452, 419]
decode_steps: 0
effort: quick
paths: []
