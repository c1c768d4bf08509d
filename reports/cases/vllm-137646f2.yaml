model:
  tiny: zaya
  config: {hidden_act: gelu}
engines: [vllm]
dtype: float32
inputs:
- token_ids: [452, 419, 289]
decode_steps: 0
effort: quick
paths: []
