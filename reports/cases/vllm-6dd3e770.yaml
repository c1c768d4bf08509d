model:
  tiny: kimi_k25
  config: {projection_layer_norm_eps: 0.01}
engines: [vllm]
dtype: float32
inputs:
- prompt: <|vision_start|><|media_pad|><|vision_end|>Describe it.
  images: [image.png]
decode_steps: 3
modalities: [text, image]
effort: quick
paths: []
