model:
  tiny: gemma3
  config:
    text_config:
      rope_parameters:
        full_attention: {rope_theta: 1000000.0, rope_type: yarn, factor: 4.0, original_max_position_embeddings: 128, attention_factor: 1.5}
        sliding_attention: {rope_theta: 10000.0, rope_type: yarn, factor: 4.0, original_max_position_embeddings: 128,
          attention_factor: 1.5}
engines:
  sglang:
    args: {enable_multimodal: true}
dtype: float32
inputs:
- token_ids: [452, 419, 289, 227]
decode_steps: 0
modalities: [text, image]
effort: quick
paths: []
