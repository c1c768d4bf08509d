"""The driver's side of the worker processes: start them, send them jobs and clean up after them."""
