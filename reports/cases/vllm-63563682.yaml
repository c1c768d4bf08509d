model:
  tiny: qianfan_ocr
  config:
    vision_config: {use_mean_pooling: false}
engines: [vllm]
dtype: float32
inputs:
- token_ids: [452, 419]
decode_steps: 0
modalities: [text, image]
effort: quick
paths: []
