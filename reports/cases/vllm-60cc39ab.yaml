model:
  tiny: qwen3_omni_moe_thinker
  config:
    text_config: {rms_norm_eps: 0.01}
engines:
  vllm:
    args:
      limit_mm_per_prompt: {image: 1, audio: 1, video: 0}
dtype: float32
inputs:
- prompt: <|vision_start|><|image_pad|><|vision_end|>Describe it.
  images: [image.png]
decode_steps: 3
modalities: [text, image]
effort: quick
paths: []
