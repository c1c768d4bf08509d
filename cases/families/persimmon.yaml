# Squared ReLU, and q, k and v stored head by head.
model: {tiny: persimmon}
dtype: bfloat16
effort: quick
