# Short convolutions, with a conv state, between attention layers.
model: {tiny: lfm2}
dtype: bfloat16
paths: [batch, reuse]
decode_steps: 3
