model: HuggingFaceTB/SmolLM2-135M-Instruct
dtype: bfloat16
tags: [real]
effort: quick
