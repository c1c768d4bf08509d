model:
  tiny: mistral3
  config:
    vision_config: {hidden_act: gelu}
engines: [sglang]
dtype: float32
inputs:
- prompt: '[IMG]Describe it.'
  images: [image.png]
decode_steps: 3
modalities: [text, image]
effort: quick
paths: []
