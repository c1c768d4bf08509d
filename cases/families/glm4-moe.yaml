# Sigmoid routing with a correction bias. vLLM needs an explicit head_dim.
model:
  tiny: glm4_moe
  config: {head_dim: 64}
dtype: bfloat16
effort: quick
