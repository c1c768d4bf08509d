# The router is a sibling of the experts. It returns logits in vLLM and probabilities in transformers: not a divergence.
model:
  tiny: gemma4_text
  config: {enable_moe_block: true, num_experts: 8, top_k_experts: 2, moe_intermediate_size: 64}
dtype: bfloat16
engines: [vllm, sglang]
expect:
  - engine: sglang
    versions: "<=1.0.1"
    stage: settings
    location: "model.layers.*.experts"
    reason: The experts use the exact GELU, where the config asks for the tanh form.
