model: HuggingFaceTB/SmolLM2-135M-Instruct
dtype: [float32, bfloat16]
tags: [real]
