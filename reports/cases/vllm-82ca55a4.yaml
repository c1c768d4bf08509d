model:
  tiny: glm4v
  config:
    text_config: {attention_bias: null}
engines: [vllm]
dtype: float32
inputs:
- token_ids: [452, 419, 289]
decode_steps: 0
modalities: [text, image]
effort: quick
paths: []
