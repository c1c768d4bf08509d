model: {tiny: llama}
lora:
  - {tiny: {target_modules: [embed_tokens]}}
  - {tiny: {target_modules: [embed_tokens]}}
engines:
  vllm: {args: {enable_lora_embedding_modules: true}}
paths: [batch]
expect:
  - engine: vllm
    versions: "<=0.35.0"
    code: embeddings
    reason: In the Transformers backend, every row of a step takes the first row's lora_embedding_A.
