model:
  tiny: glm4v
  config:
    vision_config: {hidden_act: gelu}
engines: [sglang]
dtype: float32
inputs:
- prompt: <|image|>Describe it.
  images: [image.png]
decode_steps: 3
modalities: [text, image]
effort: quick
paths: []
