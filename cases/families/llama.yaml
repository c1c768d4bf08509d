# Pre-norm blocks. vLLM runs it with its transformers backend.
model: {tiny: llama}
dtype: [float32, bfloat16, float16]
effort: quick
