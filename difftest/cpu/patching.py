"""Tools for patching an engine for the CPU route, and for recognising engine code that needs a GPU."""

import ast
import inspect
import linecache
import re
import traceback
from collections.abc import Callable
from functools import wraps
from typing import Any

from difftest.errors import CouldNotTest

_GPU_PACKAGES = ("sgl_", "flashinfer", "flash_attn", "deep_gemm", "deep_ep", "tilelang", "cutlass")
_NO_GPU = (
    "no NVIDIA driver",
    "No CUDA GPUs",
    "not compiled with CUDA",
    "active drivers",
    "arguments from the 'CPU'",
)


class Overlay:
    """A proxy for an object that overrides some of its attributes. The original is not modified."""

    def __init__(self, original: Any, **changed: Any) -> None:
        vars(self).update(changed, _original=original)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._original, name)


def drop_assertions(function: Callable) -> None:
    """Compile a module-level function again without its `assert` statements."""
    function = inspect.unwrap(function)
    module = compile(inspect.getsource(function), function.__code__.co_filename, "exec", optimize=1)
    function.__code__ = next(code for code in module.co_consts if inspect.iscode(code))


def accept_cpu_tensors(function: Callable) -> None:
    """Make a function that launches a Triton kernel ask for a CPU tensor wherever it asks for a CUDA one."""
    code = function.__code__
    function.__code__ = code.replace(co_names=tuple("is_cpu" if name == "is_cuda" else name for name in code.co_names))


def refusing_gpu_code(function: Callable) -> Callable:
    """Wrap `function` so that an error caused by the missing GPU is raised as `CouldNotTest`.

    Reporting such an error as a crash would blame the engine for a limit of the CPU route.
    """

    @wraps(function)
    def guarded(*args: Any, **kwargs: Any) -> Any:
        try:
            return function(*args, **kwargs)
        except Exception as error:
            frame = traceback.extract_tb(error.__traceback__)[-1]
            if not _needs_gpu(error, frame):
                raise
            traceback.print_exc()
            raise CouldNotTest(
                f"This model reaches code that difftest cannot run on a CPU: {type(error).__name__} in {frame.name} "
                f"({str(error).partition(chr(10))[0][:200] or frame.line}). Run it on a GPU."
            ) from None

    return guarded


def _needs_gpu(error: Exception, frame: traceback.FrameSummary) -> bool:
    if isinstance(error, NameError):
        return error.name in _imported_names(frame.filename)  # imported but undefined: under `if is_cuda`
    if isinstance(error, ImportError):
        missing = isinstance(error, ModuleNotFoundError)
        return (error.name or "").startswith(_GPU_PACKAGES) or (not missing and "flash_attn" in str(error))
    if isinstance(error, AttributeError):
        return str(error).startswith("'_OpNamespace'")  # a compiled operator that was never loaded
    if isinstance(error, NotImplementedError) and frame.name == "forward_native":
        return True  # an operation that has only kernels
    if (frame.line or "").startswith(("raise", "assert")) and re.search(r"\bCUDA\b|'fa3'|TRTLLM", str(error)):
        return True  # a check that asks for the device, or for an attention backend that needs it
    if isinstance(error, AssertionError) and "is_cuda" in (frame.line or ""):
        return True
    return type(error).__name__ == "InterpreterError" or any(phrase in str(error) for phrase in _NO_GPU)


def _imported_names(filename: str) -> set[str]:
    tree = ast.parse("".join(linecache.getlines(filename)))
    return {node.asname or node.name for node in ast.walk(tree) if isinstance(node, ast.alias)}
