model:
  tiny: deepseek_v3
  config:
    rope_parameters: {rope_theta: 10000.0, rope_type: linear, factor: 4.0}
engines: [vllm]
dtype: float32
inputs:
- token_ids: [452, 419]
decode_steps: 0
effort: quick
paths: []
