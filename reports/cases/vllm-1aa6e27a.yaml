model:
  tiny: gpt_oss
  config: {swiglu_alpha: 3.404}
engines: [vllm]
dtype: float32
inputs:
- token_ids: [452, 419]
decode_steps: 0
effort: quick
paths: []
