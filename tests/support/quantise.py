"""Write valid compressed-tensors checkpoints from a float one."""

from benchmarks.quantised import formats
from benchmarks.quantised.formats import pack

__all__ = ["fp8", "pack", "w4a16"]


def w4a16(src, out):
    """Quantise to symmetric 4-bit weights in groups of 32, packed eight per int32."""
    return formats.write(formats.W4A16, src, out)


def fp8(src, out, *, activations=False):
    """Quantise to FP8 weights with per-row scales. With ``activations``, the engine also quantises inputs per token."""
    return formats.write(formats.FP8_DYNAMIC if activations else formats.FP8_WEIGHTS, src, out)
