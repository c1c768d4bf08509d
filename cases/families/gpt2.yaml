# Learned positions, layer norms and transposed weights.
model: {tiny: gpt2}
dtype: float16
effort: quick
