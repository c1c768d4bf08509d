model: {tiny: gpt_oss, config: {swiglu_alpha: 1.0}}
engines: [vllm]
paths: []
expect:
  - engine: vllm
    versions: "<=0.35.0"
    code: unread-key
    message: swiglu_alpha
    reason: Never reads swiglu_alpha.
