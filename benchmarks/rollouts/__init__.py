"""Sample rollouts from the real engines, spoil the dumps in known ways, and check what difftest makes of each."""
