model: {tiny: qwen2_5_vl}
modalities: [video]
paths: []
decode_steps: 2
expect:
  - engine: sglang
    versions: "<=1.0.1"
    code: frame-rate
    reason: The processor is not told the rate of the sampled frames, and takes it to be 24 a second.
  - {engine: sglang, versions: "<=1.0.1", code: chat-ids, reason: A chat without media gets a second BOS token.}
