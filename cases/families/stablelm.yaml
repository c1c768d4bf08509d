# A partial rotary embedding.
model: {tiny: stablelm}
dtype: bfloat16
effort: quick
