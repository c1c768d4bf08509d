model:
  tiny: cohere_compass
  config:
    text_config:
      rope_parameters:
        full_attention:
          mrope_interleaved: true
          mrope_section: [12, 10, 10]
          rope_theta: 10000.0
          rope_type: longrope
          factor: 4.0
          original_max_position_embeddings: 128
          short_factor: [1.0, 1.25, 1.5, 1.75, 2.0, 2.25, 2.5, 2.75, 3.0, 3.25, 3.5, 3.75, 4.0, 4.25, 4.5, 4.75, 5.0,
            5.25, 5.5, 5.75, 6.0, 6.25, 6.5, 6.75, 7.0, 7.25, 7.5, 7.75, 8.0, 8.25, 8.5, 8.75]
          long_factor: [1.0, 1.5, 2.0, 2.5, 3.0, 3.5, 4.0, 4.5, 5.0, 5.5, 6.0, 6.5, 7.0, 7.5, 8.0, 8.5, 9.0, 9.5, 10.0,
            10.5, 11.0, 11.5, 12.0, 12.5, 13.0, 13.5, 14.0, 14.5, 15.0, 15.5, 16.0, 16.5]
engines: [vllm]
dtype: float32
inputs:
- token_ids: [452, 419, 289, 227, 324, 283, 428, 244, 311, 352, 476, 321, 236, 418, 365, 224, 477, 505, 439, 474, 247,
    408, 473, 390, 309, 166, 294, 362, 478, 499, 311, 460, 228, 437, 338, 133, 404, 281, 444, 384, 128, 317, 461, 221,
    252, 462, 201, 345, 219, 499, 436, 300, 158, 250, 323, 486, 169, 339, 399, 338, 440, 335, 498, 359, 353, 298, 356,
    275, 349, 239, 200, 199]
- prompt: <|VISION_START|><|IMAGE_PAD|><|VISION_END|>Describe it.
  images: [image.png]
decode_steps: 3
modalities: [text, image]
effort: quick
paths: []
