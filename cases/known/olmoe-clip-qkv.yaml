model: {tiny: olmoe, config: {clip_qkv: 2.0, num_key_value_heads: 4}}
paths: []
expect:
  - engine: sglang
    versions: "<=1.0.1"
    code: unread-key
    message: clip_qkv
    reason: Never reads clip_qkv.
