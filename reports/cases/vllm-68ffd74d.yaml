model:
  tiny: gemma3
  config:
    text_config: {sliding_window: 8}
engines: [vllm]
dtype: float32
inputs:
- prompt: <start_of_image>Describe it.
  images: [image.png]
decode_steps: 3
modalities: [text, image]
effort: quick
paths: []
