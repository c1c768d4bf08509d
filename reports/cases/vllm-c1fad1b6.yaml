model:
  tiny: qwen2_5_omni_thinker
  config:
    text_config: {rms_norm_eps: 0.01}
engines: [vllm]
dtype: float32
inputs:
- prompt: <|vision_start|><|IMAGE|><|vision_end|>Describe it.
  images: [image.png]
decode_steps: 3
modalities: [text, image]
effort: quick
paths: []
