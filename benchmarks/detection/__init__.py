"""How many planted faults difftest catches, and how many false alarms it raises. See docs/detection.md."""
