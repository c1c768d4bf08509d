model: {tiny: ministral3}
engines: [vllm]
dtype: float32
inputs:
- token_ids: [452, 419, 289, 227, 324, 283, 428, 244, 311, 352, 476, 321, 236, 418, 365, 224, 477, 505, 439, 474, 247,
    408, 473, 390, 309, 166, 294, 362, 478, 499, 311, 460, 228]
decode_steps: 0
effort: quick
paths: []
