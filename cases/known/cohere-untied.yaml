model: {tiny: cohere, config: {tie_word_embeddings: false}}
paths: []
expect:
  - engine: vllm
    versions: "<=0.35.0"
    location: lm_head.weight
    reason: Uses the embeddings as the head.
  - engine: sglang
    versions: "<=1.0.1"
    location: lm_head.weight
    reason: Uses the embeddings as the head.
