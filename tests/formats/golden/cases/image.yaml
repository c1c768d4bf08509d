# An image input, whose pixels the engine prepares in another way.
model: {tiny: llava, config: {text_config: {num_hidden_layers: 1}}}
dtype: float32
engines:
  vllm: {args: {mm_processor_kwargs: {image_mean: [0.1, 0.1, 0.1]}}}
inputs:
  - {name: picture, prompt: Describe it., images: [picture.png]}
decode_steps: 1
paths: []
