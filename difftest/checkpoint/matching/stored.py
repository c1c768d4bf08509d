"""Group stored tensors into the float weights that they represent. Imports no torch."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

from difftest.checkpoint.safetensors_file import TensorHeader
from difftest.checkpoint.schemes import weight_of

Shape = tuple[int | None, ...]
"""A shape in which None is a size that packing makes unknown."""


@dataclass(frozen=True)
class Weight:
    shape: Shape | None
    parts: dict[str, TensorHeader] = field(default_factory=dict)
    """The tensors in the files that make up this weight, by their full names."""
    unrecognised: bool = False
    """Whether the parts have suffixes that no known format uses."""

    def roles(self, name: str) -> dict[str, TensorHeader]:
        """Return the parts by the suffix after the module's name, such as ``weight_packed`` or ``scales``."""
        module = name.rpartition(".")[0]
        return {part.removeprefix(f"{module}."): header for part, header in self.parts.items()}


def stored_weights(tensors: Mapping[str, TensorHeader], leaves: Collection[str] | None = None) -> dict[str, Weight]:
    """Group tensors by weight.

    ``leaves`` are the last components of the model's tensor names. A tensor with any other suffix is treated as part of
    an encoded weight.
    """
    groups: dict[str, dict[str, TensorHeader]] = defaultdict(dict)
    unrecognised = set()
    for name, header in tensors.items():
        module, _, leaf = name.rpartition(".")
        owner = name
        if leaf != "weight" and leaf not in (leaves or ()):
            owner = weight_of(name) or name
            if owner == name and module and leaves is not None and f"{module}.weight" not in tensors:
                owner = f"{module}.weight"
                unrecognised.add(owner)
        groups[owner][name] = header
    return {name: Weight(_shape(name, parts), parts, name in unrecognised) for name, parts in groups.items()}


def _shape(name: str, parts: dict[str, TensorHeader]) -> Shape | None:
    module = name.rpartition(".")[0]
    if header := parts.get(name):
        # Unsigned bytes and 32-bit words beside a scale hold several values each.
        packed = header.dtype in ("U8", "I32", "F4") and len(parts) > 1
        return None if packed or any(".quant_state" in part for part in parts) else header.shape
    if (words := parts.get(f"{module}.weight_packed")) and len(words.shape) == 2:
        return (words.shape[0], None)
    if f"{module}.qweight" in parts and (scales := parts.get(f"{module}.scales")) and len(scales.shape) == 2:
        return (scales.shape[1], None)
    return None
