model: {tiny: exaone4}
engines: [sglang]
dtype: float32
inputs:
- token_ids: [452, 419, 289, 227, 324]
decode_steps: 0
effort: quick
paths: []
