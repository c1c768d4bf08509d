model: HuggingFaceTB/SmolLM2-135M-Instruct
dtype: float32
effort: quick
tags: [real]
