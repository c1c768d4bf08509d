model:
  tiny: olmoe
  config: {num_key_value_heads: 4, attention_bias: true}
engines: [sglang]
dtype: float32
inputs:
- token_ids: [452, 419, 289]
decode_steps: 0
effort: quick
paths: []
