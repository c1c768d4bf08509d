# Sigmoid routing with a correction bias.
model: {tiny: glm4_moe}
dtype: bfloat16
effort: quick
