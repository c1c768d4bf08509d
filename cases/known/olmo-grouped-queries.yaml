model: {tiny: olmo, config: {num_key_value_heads: 2}}
engines: [sglang]
expect:
  - engine: sglang
    versions: "<=1.0.1"
    stage: load
    reason: Never reads num_key_value_heads.
