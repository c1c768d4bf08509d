model:
  tiny: olmo_hybrid
  config: {attention_bias: true}
engines: [vllm]
dtype: float16
inputs:
- token_ids: [452, 419]
decode_steps: 0
effort: quick
paths: []
