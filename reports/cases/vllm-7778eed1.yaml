model:
  tiny: exaone_moe
  config: {num_shared_experts: 0}
engines: [vllm]
dtype: float32
inputs:
- token_ids: [452, 419]
decode_steps: 0
effort: quick
paths: []
