# A decoder with a head of three classes.
model: {tiny: qwen3}
task: classify
dtype: bfloat16
