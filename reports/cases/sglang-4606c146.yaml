model:
  tiny: glm5_next
  config:
    text_config: {n_shared_experts: 0}
engines: [sglang]
dtype: float32
inputs:
- token_ids: [452, 419, 289, 227, 324, 283, 428, 244, 311, 352, 476, 321, 236, 418, 365, 224, 477, 505, 439, 474, 247,
    408, 473, 390, 309, 166, 294, 362, 478, 499, 311, 460, 228, 437, 338, 133, 404, 281, 444, 384, 128, 317, 461, 221,
    252, 462, 201, 345, 219, 499, 436, 300, 158, 250, 323, 486, 169, 339, 399, 338, 440, 335, 498, 359, 353, 298, 356,
    275, 349, 239, 200, 199]
- prompt: <|image|>Describe it.
  images: [image.png]
decode_steps: 3
modalities: [text, image]
effort: quick
paths: []
