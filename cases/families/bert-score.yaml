# An encoder that scores a pair of texts, with token types.
model: {tiny: bert}
task: score
dtype: bfloat16
