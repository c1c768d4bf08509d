"""Correct arithmetic for bfloat16 and FP8. The interpreter stores them as unsigned integers and computes on the bits.

Each operation is done in float32 and rounded once, to nearest even, as a GPU does.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import triton.language as tl
from triton.runtime.interpreter import InterpreterBuilder, ReduceScanOpInterface, TensorHandle

_FORMATS = {
    "bf16": (torch.bfloat16, torch.uint16),
    "fp8e4nv": (torch.float8_e4m3fn, torch.uint8),
    "fp8e5": (torch.float8_e5m2, torch.uint8),
}


def install() -> None:
    builder = InterpreterBuilder
    builder.cast_impl = _casting(builder.cast_impl)
    builder.create_fp_to_fp = _casting(builder.create_fp_to_fp)
    builder.get_bf16 = lambda self, value: _narrow(np.array([value]), tl.bfloat16)
    builder.binary_op = _binary(builder.binary_op)
    for name in ("unary_op", "ternary_op", "create_fma", "create_erf", "create_rsqrt"):
        setattr(builder, name, _rounding_once(getattr(builder, name)))
    builder.create_dot = _dot
    ReduceScanOpInterface.apply = _reducing(ReduceScanOpInterface.apply)


def _is_narrow(value: Any) -> bool:
    return type(value) is TensorHandle and value.dtype.scalar.name in _FORMATS


def widen(value: Any) -> Any:
    """Convert a bfloat16 or FP8 handle to float32, and return any other value unchanged."""
    if not _is_narrow(value):
        return value
    bits = torch.from_numpy(np.array(value.data))
    return TensorHandle(bits.view(_FORMATS[value.dtype.scalar.name][0]).float().numpy(), tl.float32)


def _narrow(data: np.ndarray, dtype: Any) -> Any:
    real, bits = _FORMATS[dtype.name]
    values = torch.from_numpy(np.array(data, dtype=np.float32))
    if real.itemsize == 1:  # a GPU's conversion to FP8 saturates
        values = values.clamp(torch.finfo(real).min, torch.finfo(real).max)
    return TensorHandle(values.to(real).view(bits).numpy(), dtype)


def _casting(original: Callable) -> Callable:
    def cast(self: Any, source: Any, target: Any, *rounding: Any) -> Any:
        if any("RTZ" in str(mode) for mode in rounding):
            return original(self, source, target, *rounding)
        if target.scalar.name in _FORMATS:
            return _narrow(widen(source).data, target.scalar)
        return self.cast_impl(source, target) if rounding else original(self, widen(source), target)

    return cast


def _binary(original: Callable) -> Callable:
    def operation(self: Any, left: Any, right: Any, function: Callable) -> Any:
        if _is_narrow(left):
            data = function(widen(left).data, widen(right).data)
            return TensorHandle(data, tl.int1) if data.dtype == bool else _narrow(data, left.dtype.scalar)
        result = original(self, left, right, function)
        if result.data.dtype == bool:  # with its operands' dtype, a mask would be broadcast as integers or floats
            result.dtype = tl.int1
        return result

    return operation


def _rounding_once(original: Callable) -> Callable:
    def operation(self: Any, *operands: Any) -> Any:
        narrow = next(filter(_is_narrow, operands), None)
        if narrow is None:
            return original(self, *operands)
        return _narrow(original(self, *map(widen, operands)).data, narrow.dtype.scalar)

    return operation


def _dot(self: Any, left: Any, right: Any, total: Any, *precision: Any) -> Any:
    # Casting first lets NumPy use BLAS, which it does not for float16.
    wide = np.float32 if total.data.dtype == np.float16 else total.data.dtype
    product = widen(left).data.astype(wide, copy=False) @ widen(right).data.astype(wide, copy=False)
    return TensorHandle((product + total.data).astype(total.data.dtype, copy=False), total.dtype.scalar)


def _reducing(original: Callable) -> Callable:
    def apply(self: Any, operands: Any) -> Any:
        if not isinstance(operands, tuple) or not any(_is_narrow(x.handle) for x in operands):
            return original(self, operands)
        results = original(self, tuple(x.to(tl.float32) if _is_narrow(x.handle) else x for x in operands))
        return tuple(y.to(x.dtype) if _is_narrow(x.handle) else y for x, y in zip(operands, results, strict=True))

    return apply
