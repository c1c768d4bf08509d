# Without its window, which SGLang ignores: see known/mistral-window.yaml.
model:
  tiny: mistral
  config: {sliding_window: null}
dtype: bfloat16
effort: quick
