# Layer norms and biases throughout.
model: {tiny: starcoder2}
dtype: bfloat16
effort: quick
