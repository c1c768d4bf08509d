# A mixture of experts.
model: {tiny: mixtral}
dtype: bfloat16
