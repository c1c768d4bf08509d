# The MLP's two linears sit directly in the block.
model: {tiny: opt}
dtype: float16
