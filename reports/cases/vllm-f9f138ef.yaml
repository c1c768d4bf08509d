model:
  tiny: muse_glimmer
  config:
    vision_config: {hidden_act: silu}
engines: [vllm]
dtype: float32
inputs:
- prompt: <|patch|>Describe it.
  images: [image.png]
decode_steps: 3
modalities: [text, image]
effort: quick
paths: []
