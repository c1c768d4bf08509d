# Sigmoid routing with a correction bias. vLLM needs head_dim spelt out.
model:
  tiny: glm4_moe
  config: {head_dim: 64}
dtype: bfloat16
