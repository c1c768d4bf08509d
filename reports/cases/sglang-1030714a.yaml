model:
  tiny: deepseek_v3
  config:
    rope_parameters: {rope_theta: 10000.0, rope_type: yarn, factor: 4.0, original_max_position_embeddings: 128, mscale_all_dim: 0.5}
engines: [sglang]
dtype: float32
inputs:
- token_ids: [452, 419, 289]
decode_steps: 0
effort: quick
paths: []
