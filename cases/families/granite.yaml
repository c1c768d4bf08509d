# Multipliers on the embeddings, the branches and the logits.
model:
  tiny: granite
  config: {embedding_multiplier: 6, residual_multiplier: 0.4, attention_multiplier: 0.1, logits_scaling: 4}
dtype: bfloat16
effort: quick
