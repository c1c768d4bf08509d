model:
  tiny: cohere_compass
  config:
    text_config:
      rope_parameters:
        full_attention:
          mrope_interleaved: true
          mrope_section: [12, 10, 10]
          rope_theta: 10000.0
          rope_type: yarn
          factor: 4.0
          original_max_position_embeddings: 128
engines: [vllm]
dtype: float32
inputs:
- token_ids: [452, 419, 289, 227, 324, 283, 428, 244, 311]
decode_steps: 0
modalities: [text, image]
effort: quick
paths: []
