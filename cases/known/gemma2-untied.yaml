model: {tiny: gemma2, config: {tie_word_embeddings: false}}
paths: []
expect:
  - engine: vllm
    versions: "<=0.35.0"
    stage: load
    code: exception
    message: There is no module or parameter named 'lm_head'
    reason: Has no head to load lm_head.weight into.
  - engine: sglang
    versions: "<=1.0.1"
    location: lm_head.weight
    reason: Uses the embeddings as the head.
