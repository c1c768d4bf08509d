model:
  tiny: apertus
  config:
    rope_parameters: {factor: 8.0, high_freq_factor: 4.0, low_freq_factor: 1.0, original_max_position_embeddings: 64,
      rope_theta: 12000000.0, rope_type: proportional, partial_rotary_factor: 0.5}
engines: [vllm]
dtype: float32
inputs:
- token_ids: [452, 419, 289, 227]
decode_steps: 0
effort: quick
paths: []
