model: {tiny: qwen3}
lora: {tiny: {target_modules: [embed_tokens, lm_head]}}
engines:
  vllm:
  torch-native: {engine: sglang, args: {lora_backend: torch_native}}
expect:
  - engine: vllm
    versions: "<=0.35.0"
    code: lora-dropped
    message: enable_lora_embedding_modules
    reason: Drops the updates of the embeddings and the head by default, with a warning in its log.
  - engine: torch-native
    versions: "<=1.0.1"
    code: logits
    location: lm_head
    message: the sampler is given
    reason: In prefill, the head takes each request's adapter from the row of a token, not from the request.
