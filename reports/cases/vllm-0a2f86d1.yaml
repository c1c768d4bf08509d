model:
  tiny: falcon_h1
  config: {mamba_rms_norm: true}
engines: [vllm]
dtype: float32
inputs:
- token_ids: [452, 419]
decode_steps: 0
effort: quick
paths: []
