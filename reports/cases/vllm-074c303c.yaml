model:
  tiny: lfm2
  config: {block_dim: null}
engines: [vllm]
dtype: float32
inputs:
- token_ids: [452, 419]
decode_steps: 0
effort: quick
paths: []
