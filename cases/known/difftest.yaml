# Each of these divergences shows on the first inputs.
effort: quick
