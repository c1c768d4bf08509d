model:
  tiny: step3p7
  config:
    text_config: {attention_bias: true}
engines:
  vllm:
    args: {trust_remote_code: true}
dtype: float32
inputs:
- token_ids: [452, 419]
decode_steps: 0
modalities: [text, image]
effort: quick
paths: []
