model:
  tiny: muse_glimmer
  config:
    vision_config: {layer_norm_eps: 0.01}
engines: [vllm]
dtype: float32
inputs:
- prompt: <|patch|>Describe it.
  images: [image.png]
decode_steps: 3
modalities: [text, image]
effort: quick
paths: []
