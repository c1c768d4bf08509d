model:
  tiny: lfm3
  config: {use_attention_gate: false}
engines:
  sglang:
    args: {trust_remote_code: true}
dtype: float32
inputs:
- token_ids: [452, 419]
decode_steps: 0
effort: quick
paths: []
