# A mixture of experts, with norms on q and k.
model: {tiny: qwen3_moe}
dtype: bfloat16
effort: quick
