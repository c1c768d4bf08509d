"""The reference's side of `difftest hunt`."""
