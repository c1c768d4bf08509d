# Sandwich norms, and sliding layers with a separate rotary table.
model: {tiny: gemma3_text}
dtype: bfloat16
