model: {tiny: glm_ocr}
engines: [sglang]
dtype: float32
inputs:
- prompt: <|image|>Describe it.
  images: [image.png]
decode_steps: 3
modalities: [text, image]
effort: quick
paths: []
