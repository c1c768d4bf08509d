model:
  tiny: qwen2_vl
  config:
    vision_config: {hidden_act: gelu}
engines: [sglang]
dtype: float32
inputs:
- prompt: <|vision_start|><|image_pad|><|vision_end|>Describe it.
  images: [image.png]
decode_steps: 3
modalities: [text, image]
effort: quick
paths: []
