"""Plan and run a case: environments, worker processes and devices."""
