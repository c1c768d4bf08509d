"""`torch.mm` and `torch.bmm` with `out_dtype`, which routers use and PyTorch implements only for CUDA."""

from functools import cache

import torch


@cache  # also keeps the library alive: garbage collection would unregister its kernels
def install() -> torch.library.Library:
    library = torch.library.Library("aten", "IMPL")
    for operator in (torch.ops.aten.mm, torch.ops.aten.bmm):
        overload = getattr(operator, "dtype", None)
        if overload is not None and not overload.has_kernel_for_dispatch_key(torch.DispatchKey.CPU):
            library.impl(overload, _multiply, "CPU")
    return library


def _multiply(left: torch.Tensor, right: torch.Tensor, out_dtype: torch.dtype) -> torch.Tensor:
    return (left.float() @ right.float()).to(out_dtype)
