# Norms on q and k.
model: {tiny: qwen3}
dtype: bfloat16
