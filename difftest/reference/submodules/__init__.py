"""The reference's side of `difftest bisect`: measure inside a part, and supply the values that mend it."""
