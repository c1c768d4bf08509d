"""How many random faults in the engines' own source difftest catches. See docs/mutation.md."""
