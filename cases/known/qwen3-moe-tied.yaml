model: {tiny: qwen3_moe, config: {tie_word_embeddings: true}}
engines: [sglang]
paths: []
expect:
  - engine: sglang
    versions: "<=1.0.1"
    location: lm_head.weight
    reason: Never reads tie_word_embeddings, and leaves the head unwritten.
