"""Observation inside the process that runs the model. It is the same for every engine and device."""
