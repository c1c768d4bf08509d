model:
  tiny: hy_v4_vl
  config:
    vision_config: {hidden_act: silu}
engines: [vllm]
dtype: float32
inputs:
- prompt: <|image_start|><|image_pad|><|image_end|>Describe it.
  images: [image.png]
decode_steps: 3
modalities: [text, image]
effort: quick
paths: []
