model: {tiny: qwen3}
lora:
  - {name: rslora, tiny: {use_rslora: true, target_modules: [q_proj, v_proj]}}
  - {name: alphas, tiny: {alpha_pattern: {down_proj: 40}, target_modules: [o_proj, down_proj]}}
engines: [sglang]
paths: []
expect:
  - engine: sglang
    versions: "<=1.0.1"
    code: lora-scale
    message: ignores use_rslora
    reason: Scales every update by lora_alpha / r.
  - engine: sglang
    versions: "<=1.0.1"
    code: lora-scale
    message: ignores alpha_pattern
    reason: Scales every update by lora_alpha / r.
