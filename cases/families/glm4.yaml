# Interleaved rotary pairs on half of each head.
model: {tiny: glm4}
dtype: bfloat16
effort: quick
