# A gated shared expert.
model: {tiny: qwen2_moe}
dtype: bfloat16
effort: quick
