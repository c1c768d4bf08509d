"""Score an RL dump's rollouts with the reference, and search for what explains the values that differ."""
