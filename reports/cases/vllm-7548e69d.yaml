model:
  tiny: gpt_oss
  config:
    rope_parameters: {beta_fast: 32.0, beta_slow: 1.0, factor: 4.0, original_max_position_embeddings: 128, rope_theta: 150000.0,
      rope_type: yarn, truncate: false, mscale: 1.0, mscale_all_dim: 0.5}
engines: [vllm]
dtype: float32
inputs:
- token_ids: [452, 419]
decode_steps: 0
effort: quick
paths: []
