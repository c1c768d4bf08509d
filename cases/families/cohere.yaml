# Attention and MLP in parallel. The blocks return a stale residual.
model: {tiny: cohere}
dtype: bfloat16
effort: quick
