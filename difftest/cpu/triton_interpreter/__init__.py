"""Runs the engines' Triton kernels on a CPU, in Triton's NumPy interpreter (triton 3.8 and 3.9).

The interpreter is a debugging aid and differs from compiled Triton in ways that give wrong numbers silently.
It has no extension points, so the repairs patch its private classes in memory.
`kernels` holds PyTorch versions of what cannot be interpreted, or only too slowly.
"""

from functools import cache


@cache
def install() -> None:
    """Call before importing any kernel: modules bind `exp = tl.exp` and their autotuners at import."""
    from difftest.cpu.triton_interpreter import language, narrow_floats

    narrow_floats.install()
    language.install()
