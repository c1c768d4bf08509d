"""Start, talk to and clean up the workers' processes, from the driver's side."""
