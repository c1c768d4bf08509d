model:
  tiny: muse_glimmer
  config:
    text_config: {attention_bias: true}
engines: [vllm]
dtype: float32
inputs:
- token_ids: [452, 419]
decode_steps: 0
modalities: [text, image]
effort: quick
paths: []
