"""The engine's side of `difftest bisect`: filter the trace, and record or overwrite the tensors inside a part."""
