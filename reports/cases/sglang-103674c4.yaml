model:
  tiny: qwen2_moe
  config: {decoder_sparse_step: 2}
engines: [sglang]
dtype: float32
inputs:
- token_ids: [452, 419]
decode_steps: 0
effort: quick
paths: []
