model:
  tiny: qwen4_exp_text
  config: {tie_word_embeddings: true}
engines: [vllm]
dtype: bfloat16
inputs:
- token_ids: [452, 419]
decode_steps: 0
effort: quick
paths: []
