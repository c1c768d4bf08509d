"""The reference's side of `difftest bisect`: measure the sites inside a part, and supply values for interventions."""
