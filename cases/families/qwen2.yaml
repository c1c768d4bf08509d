# Biases on q, k and v.
model: {tiny: qwen2}
dtype: float16
effort: quick
