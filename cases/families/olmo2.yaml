# Norms after the branches.
model: {tiny: olmo2}
dtype: bfloat16
effort: quick
