"""Make interpreted kernels behave like compiled ones, and launch them with less overhead."""

import ast
import dataclasses
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import numpy as np
import triton.language as tl
from triton.language.extra import libdevice
from triton.runtime import interpreter
from triton.runtime.autotuner import Autotuner

# The interpreter's libdevice functions are declarations that return None.
_LIBDEVICE: dict[str, Callable] = {
    "exp": np.exp,
    "exp2": np.exp2,
    "expm1": np.expm1,
    "fast_dividef": np.divide,
    "fast_expf": np.exp,
    "fast_log2f": np.log2,
    "fast_logf": np.log,
    "log": np.log,
    "log1p": np.log1p,
    "log2": np.log2,
    "pow": np.power,
    "rint": np.rint,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "tanh": np.tanh,
}


def install() -> None:
    _patch_builtins_once()
    _skip_autotuning()
    _cache_numpy_dtypes()
    _protect_launch_arguments()
    interpreter.ASTTransformer.visit_For = _loop_over_tensors
    for name, function in _LIBDEVICE.items():
        setattr(libdevice, name, _elementwise(function))
    # The overflow check redoes all integer arithmetic in 64 bits, for an assertion that only debug mode makes.
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)
    interpreter.TensorHandle.__post_init__ = lambda self: None
    # On a CPU a kernel works on its arguments in place: nothing is copied to a host and back.
    interpreter.GridExecutor._init_args_hst = lambda self, arguments, keywords: (list(arguments), dict(keywords))
    interpreter.GridExecutor._restore_args_dev = lambda self, *arguments: None


def _patch_builtins_once() -> None:
    """Patch Triton's builtins once. Triton swaps them at each call, which is slow and misses `exp = tl.exp`."""
    interpreter._patch_lang(SimpleNamespace(__globals__={"tl": tl, "core": tl.core}))
    interpreter._patch_lang = lambda function: interpreter._LangPatchScope()


def _skip_autotuning() -> None:
    """Always use an autotuner's first config, because timing the candidates needs a GPU driver."""
    original = Autotuner.__init__

    def with_first_config(self: Any, function: Any, names: Any, configs: Any, *args: Any, **kwargs: Any) -> None:
        original(self, function, names, configs and configs[:1], *args, **kwargs)

    Autotuner.__init__ = with_first_config


def _cache_numpy_dtypes() -> None:
    """Remember each type's NumPy dtype. The interpreter rebuilds its whole table for every lookup."""
    original, known = interpreter._get_np_dtype, dict[str, Any]()

    def numpy_dtype(dtype: Any) -> Any:
        if dtype.name not in known:
            known[dtype.name] = original(dtype)
        return known[dtype.name]

    interpreter._get_np_dtype = numpy_dtype


def _protect_launch_arguments() -> None:
    original = interpreter.GridExecutor.__call__

    def launch(self: Any, *args: Any, **kwargs: Any) -> None:
        grid = self.grid
        # A grid function may write to the dict it gets, which here holds the kernel's own arguments.
        self.grid = (lambda arguments: tuple(grid(dict(arguments)))) if callable(grid) else tuple(grid)
        with np.errstate(all="ignore"):  # masked lanes overflow by design
            original(self, *args, **kwargs)

    interpreter.GridExecutor.__call__ = launch


def _loop_over_tensors(self: Any, loop: ast.For) -> Any:
    """Make a `range` loop's variable a tensor, as it is in a compiled kernel.

    The interpreter converts every assigned value to a tensor, so this prepends `i = i` to the loop's body.
    """
    if isinstance(loop.iter, ast.Call) and ast.unparse(loop.iter.func) in ("range", "tl.range"):
        name = ast.unparse(loop.target)
        assignment = ast.parse(f"{name} = {name}").body[0]
        for node in ast.walk(assignment):
            ast.copy_location(node, loop.target)
        loop.body.insert(0, assignment)
    return self.generic_visit(loop)


def _elementwise(function: Callable) -> Callable:
    def call(*operands: Any) -> Any:
        tensors = [interpreter.interpreter_semantic.to_tensor(x) for x in operands]
        data = function(*(x.to(tl.float32).handle.data for x in tensors))
        like = max(tensors, key=lambda x: x.handle.data.size)
        result = tl.tensor(interpreter.TensorHandle(data, tl.float32), like.to(tl.float32).type)
        return result.to(tensors[0].dtype)

    return call
