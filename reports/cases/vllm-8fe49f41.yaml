model:
  tiny: step3p7
  config:
    vision_config: {layer_norm_eps: 0.01}
engines:
  vllm:
    args: {trust_remote_code: true}
dtype: float32
inputs:
- prompt: <im_patch>Describe it.
  images: [image.png]
decode_steps: 3
modalities: [text, image]
effort: quick
paths: []
