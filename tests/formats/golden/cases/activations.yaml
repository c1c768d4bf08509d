# A module gives a wrong output. The prompt is text, so the tokenizers are compared too.
model: {tiny: qwen3, config: {num_hidden_layers: 2}}
dtype: float32
engines:
  sglang: {patch: "patches.py:scale_the_mlp"}
inputs:
  - {name: text, prompt: The harbour is calm.}
decode_steps: 2
paths: []
