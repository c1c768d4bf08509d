model:
  tiny: qwen3_5
  config:
    text_config:
      rope_parameters:
        mrope_interleaved: true
        mrope_section: [4, 2, 2]
        partial_rotary_factor: 0.25
        rope_theta: 10000.0
        rope_type: yarn
        factor: 4.0
        original_max_position_embeddings: 128
        attention_factor: 1.5
engines: [sglang]
dtype: float32
inputs:
- token_ids: [452, 419]
decode_steps: 0
modalities: [text, image]
effort: quick
paths: []
