"""An engine's side of `difftest bisect`: record less, look inside a part, or overwrite a value there."""
