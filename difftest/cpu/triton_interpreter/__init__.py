"""Run the engines' Triton kernels on a CPU, in Triton's NumPy interpreter (triton 3.8 and 3.9).

The interpreter is a debugging aid and differs from compiled Triton in ways that silently give wrong numbers. It has no
extension points, so this package patches its private classes in memory. `difftest.cpu.kernels` has PyTorch versions of
the kernels that cannot be interpreted, or only too slowly.
"""

from functools import cache


@cache
def install() -> None:
    """Patch the interpreter.

    Call this before importing any kernel: modules bind `exp = tl.exp` and create their autotuners at import.
    """
    from difftest.cpu.triton_interpreter import language, memory, narrow_floats, typed_once

    narrow_floats.install()
    memory.install()
    typed_once.install()
    language.install()
