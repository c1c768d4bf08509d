# Trained weights under the full workload. The whole model takes minutes for that on a CPU.
model: HuggingFaceTB/SmolLM2-135M-Instruct
layers: 4
dtype: bfloat16
tags: [real]
