# Soft caps on attention and on the logits.
model: {tiny: gemma2}
dtype: bfloat16
