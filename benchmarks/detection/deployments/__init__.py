"""Pasted launch lines: clean ones over several seeds, and faults in the server."""
