model: {tiny: gemma3}
engines:
  sglang:
    args: {enable_multimodal: true}
dtype: float32
inputs:
- prompt: <start_of_image>Describe it.
  images: [image.png]
decode_steps: 3
modalities: [text, image]
effort: quick
paths: []
