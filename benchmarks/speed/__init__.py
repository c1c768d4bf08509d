"""What difftest costs, against what people do without it. See docs/speed.md."""
