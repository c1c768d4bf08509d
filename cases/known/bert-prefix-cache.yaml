model: {tiny: bert}
task: classify
engines:
  sglang: {args: {disable_radix_cache: false}} # its default
expect:
  - engine: sglang
    versions: "<=1.0.1"
    code: split-prompt
    reason: The prefix cache stays on for BERT, so tokens that were cached for another text are not computed.
