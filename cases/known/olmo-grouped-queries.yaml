model: {tiny: olmo, config: {num_key_value_heads: 2}}
engines: [sglang]
expect:
  - engine: sglang
    versions: "<=1.0.1"
    stage: load
    location: "model.layers.*.self_attn.k_proj.weight"
    code: exception
    message: "exceeds dimension size*QKVParallelLinear.weight_loader"
    reason: Never reads num_key_value_heads.
