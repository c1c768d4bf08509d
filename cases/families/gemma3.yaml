# Sandwich norms, and sliding layers with a rotary table of their own.
model: {tiny: gemma3_text}
dtype: bfloat16
