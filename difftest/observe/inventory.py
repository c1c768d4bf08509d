"""List a loaded model's tensors and attributes, so that the results of two loaders can be compared."""

from __future__ import annotations

import torch

from difftest.observe.provenance import Fingerprint
from difftest.observe.steps import dtype_name
from difftest.trace.capture import Inventory, TensorSummary


def add_tensors(inventory: Inventory, model: torch.nn.Module) -> bool:
    """Add the tensors that are not yet listed, and return whether there were any. Some buffers are created lazily."""
    known = len(inventory.tensors)
    for name, tensor in (*model.named_parameters(), *model.named_buffers()):
        if name not in inventory.tensors:
            inventory.tensors[name] = TensorSummary(
                dtype=dtype_name(tensor),
                shape=[*tensor.shape],
                checksum=0 if tensor.is_meta else _checksum(tensor),
                parameter=isinstance(tensor, torch.nn.Parameter),
            )
    return len(inventory.tensors) > known


def _checksum(tensor: torch.Tensor) -> int:
    """Return a checksum of the values, so that a lossless cast does not change it."""
    return Fingerprint.of(tensor.detach().cpu().float() if tensor.is_floating_point() else tensor).checksum


def attributes(model: torch.nn.Module) -> dict[str, list[str]]:
    """Return each module's attribute names, including its quantisation method's, where post-load steps put results."""
    found = {}
    for name, module in model.named_modules():
        method = getattr(getattr(module, "quant_method", None), "__dict__", {})
        names = {*vars(module), *module._parameters, *module._buffers, *module._modules, *method}
        found[name] = sorted(names - vars(torch.nn.Module()).keys())
    return found
