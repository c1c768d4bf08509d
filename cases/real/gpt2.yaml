model: openai-community/gpt2
dtype: [float32, bfloat16]
effort: quick
tags: [real]
