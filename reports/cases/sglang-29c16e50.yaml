model:
  tiny: qwen3_vl
  config:
    text_config: {rms_norm_eps: 0.01}
engines: [sglang]
dtype: float32
inputs:
- prompt: <|vision_start|><|image_pad|><|vision_end|>Describe it.
  images: [image.png]
decode_steps: 3
modalities: [text, image]
effort: quick
paths: []
