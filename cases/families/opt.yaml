# The MLP's two linears are direct children of the block.
model: {tiny: opt}
dtype: float16
effort: quick
