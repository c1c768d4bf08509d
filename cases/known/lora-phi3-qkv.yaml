model: {tiny: phi3, config: {num_hidden_layers: 1}}
lora: {tiny: {target_modules: [qkv_proj, o_proj]}}
engines: [vllm]
paths: []
expect:
  - engine: vllm
    versions: "<=0.35.0"
    code: lora-dropped
    location: "*.qkv_proj"
    reason: The Transformers backend lists no packed modules for a fused qkv_proj, so no LoRA layer wraps it.
