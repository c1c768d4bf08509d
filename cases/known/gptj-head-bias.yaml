model: {tiny: gptj}
engines: [sglang]
paths: []
expect:
  - engine: sglang
    versions: "<=1.0.1"
    location: lm_head
    reason: Loads the bias of the head and never adds it.
