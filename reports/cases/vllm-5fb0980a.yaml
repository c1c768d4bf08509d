model:
  tiny: deepseek_v3
  config: {rms_norm_eps: 0.01}
engines: [vllm]
dtype: float32
inputs:
- token_ids: [452, 419]
decode_steps: 0
effort: quick
paths: []
