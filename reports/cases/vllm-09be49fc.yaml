model:
  tiny: param2moe
  config: {hidden_act: gelu}
engines:
  vllm:
    args: {trust_remote_code: true}
dtype: float32
inputs:
- token_ids: [452, 419]
decode_steps: 0
effort: quick
paths: []
