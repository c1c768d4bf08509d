# Norms without weights. SGLang's code has no grouped-query attention.
model:
  tiny: olmo
  config: {num_key_value_heads: 4}
dtype: bfloat16
effort: quick
