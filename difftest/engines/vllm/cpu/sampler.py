"""Run vLLM's sampling kernels on wider blocks of the vocabulary, because the interpreter's cost is per block.

The kernels' code is unchanged, and takes its block size as an argument. A row still spans several blocks.
"""

from typing import Any

from triton.runtime.interpreter import InterpretedFunction

from difftest.observe.wrapping import wrap

NAME = "sampler block size"
WIDENS_FROM = 8192
"""The smallest vocabulary for which blocks are widened."""

_LOOPING = ("_topk_log_softmax_kernel", "_min_p_kernel")
"""The kernels that loop over a row's blocks."""
_DRAW = "_gumbel_sample_kernel"
"""The kernel that has a program for each block, and writes the block's maximum."""


def install() -> None:
    wrap(InterpretedFunction, "run", _run)


def _run(original: Any, kernel: Any, *args: Any, grid: Any, **kwargs: Any) -> Any:
    if kernel.__name__ in (*_LOOPING, _DRAW) and "BLOCK_SIZE" in kwargs:
        given = dict(zip(kernel.arg_names, args, strict=False)) | kwargs
        size = given.get("vocab_size", 0)
        if size >= WIDENS_FROM and (kernel.__name__ != _DRAW or "local_max_ptr" in given):
            factor = max(1, (1 << (size.bit_length() - 2)) // kwargs["BLOCK_SIZE"])
            kwargs["BLOCK_SIZE"] *= factor
            if kernel.__name__ == _DRAW:
                grid = (grid[0], -(-grid[1] // factor))
                given["local_max_ptr"][:, grid[1] :] = float("-inf")
    return original(kernel, *args, grid=grid, **kwargs)
