"""The methods besides `forward` through which vLLM's model files for GPUs call a module."""

from typing import Any

from difftest.observe.calls import OtherForwards


def _as_it_is(result: Any) -> Any:
    return result


OTHER_FORWARDS: OtherForwards = {
    "forward_cuda": _as_it_is,
    "forward_native": _as_it_is,
    "forward_reduced": _as_it_is,
    "forward_with_positions": _as_it_is,
    # A norm returns (quantised output or None, output or None, residual).
    "forward_fused": lambda result: result[1:] if isinstance(result, tuple) and len(result) == 3 else (),
}
