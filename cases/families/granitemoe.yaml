# Experts stored as one tensor, and a softmax after the top k.
model: {tiny: granitemoe}
dtype: bfloat16
effort: quick
