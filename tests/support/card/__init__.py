"""A stand-in for a CUDA card, on which each engine's own CUDA platform code resolves difftest's arguments.

No kernel runs. `device` makes torch and NVML describe the card, and `resolve` starts the real adapters on it, in the
engine's interpreter, up to the point where a weight would be loaded.
"""


class Resolved(BaseException):
    """Ends the engine's start, with the settings that it has resolved."""
