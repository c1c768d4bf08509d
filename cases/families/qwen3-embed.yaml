# A decoder whose last token is the embedding.
model: {tiny: qwen3}
task: embed
dtype: bfloat16
