"""`difftest bisect`: narrow a divergence down to one operation, confirm it, and write a small reproduction."""
