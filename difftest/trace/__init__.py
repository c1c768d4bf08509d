"""The files that pass between the driver and its workers: a plan, an engine's capture, and its replay.

They are JSON and safetensors, written atomically. This package also imports inside the engines' interpreters.
"""
