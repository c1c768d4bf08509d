# Latent attention and grouped routing.
model: {tiny: deepseek_v3}
dtype: bfloat16
