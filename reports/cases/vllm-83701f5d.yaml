model:
  tiny: gpt_oss
  config: {attention_bias: false}
engines: [vllm]
dtype: float32
inputs:
- token_ids: [452, 419, 289]
decode_steps: 0
effort: quick
paths: []
