model: {tiny: laguna}
engines: [vllm]
paths: []
expect:
  - engine: vllm
    versions: "<=0.35.0"
    stage: load
    code: exception
    message: "not initialized from checkpoint*e_score_correction_bias"
    reason: The experts' loader never passes mlp.experts.e_score_correction_bias on to the router.
