model:
  tiny: kimi_linear
  config: {q_lora_rank: 128}
engines: [sglang]
dtype: float32
inputs:
- token_ids: [452, 419]
decode_steps: 0
effort: quick
paths: []
