# An encoder and a decoder with cross-attention.
model: {tiny: whisper}
dtype: bfloat16
