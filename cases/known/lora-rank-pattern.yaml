model: {tiny: qwen3, config: {num_hidden_layers: 1}}
lora: {tiny: {target_modules: [o_proj, down_proj], rank_pattern: {o_proj: 4}}}
engines: [sglang]
paths: []
expect:
  - engine: sglang
    versions: "<=1.0.1"
    code: exception
    message: LoRA buffer shape
    reason: Accepts the adapter, then copies every matrix to its slot as if it had the rank r.
