# Each of these divergences shows on the first inputs. The family cases run the full workload.
effort: quick
