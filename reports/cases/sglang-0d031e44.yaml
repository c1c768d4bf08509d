model:
  tiny: glm4v
  config:
    text_config:
      rope_parameters:
        mrope_section: [4, 6, 6]
        partial_rotary_factor: 0.5
        rope_theta: 10000.0
        rope_type: yarn
        factor: 4.0
        original_max_position_embeddings: 128
        mscale: 1.0
        mscale_all_dim: 0.5
engines: [sglang]
dtype: float32
inputs:
- token_ids: [452, 419]
decode_steps: 0
modalities: [text, image]
effort: quick
paths: []
