model:
  tiny: deepseek_v3
  config:
    rope_parameters: {rope_theta: 10000.0, rope_type: yarn, factor: 4.0, original_max_position_embeddings: 128, truncate: false}
engines: [sglang]
dtype: float32
inputs:
- token_ids: [452, 419, 289, 227, 324, 283, 428, 244, 311, 352, 476, 321, 236, 418, 365, 224, 477, 505, 439, 474, 247,
    408, 473, 390, 309, 166, 294]
decode_steps: 0
effort: quick
paths: []
