# q, k and v, and gate and up, fused in the checkpoint.
model: {tiny: phi3}
dtype: bfloat16
effort: quick
