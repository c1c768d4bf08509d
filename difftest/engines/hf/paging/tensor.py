"""A tensor that has a shape, a dtype and a device, and whose values are in a `Page`."""

from __future__ import annotations

from typing import Any

import torch

from difftest.engines.hf.paging.store import Page, Store

_DATA: Any = torch.Tensor.data


class Paged(torch.Tensor):
    page: Page

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(cls, page: Page, like: torch.Tensor, device: torch.device) -> Paged:
        """`like` gives the dtype, and the place of each element in `page`."""
        with torch.inference_mode(False):  # a view of an ordinary tensor has to be an ordinary one
            made = torch.Tensor._make_wrapper_subclass(
                cls, like.shape, like.stride(), like.storage_offset(), dtype=like.dtype, device=device
            )
        made.page = page
        return made

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        from difftest.engines.hf.paging import operations

        return operations.run(func, args, kwargs or {})

    @classmethod
    def spilled(cls, store: Store, tensor: torch.Tensor) -> Paged:
        """With the same strides, since they choose the kernel and so the rounding."""
        flat = tensor.detach().as_strided([extent(tensor)], [1])
        return cls(Page(store, store.spill(flat)), outline(tensor), tensor.device)

    def read(self, flat: torch.Tensor | None = None) -> torch.Tensor:
        """An ordinary tensor of the same values and strides, in `flat` if that is given."""
        if flat is None:
            flat = torch.empty(extent(self), dtype=self.dtype, device=self.device)
        self.page.read_into(flat, int(self.storage_offset()))
        return flat.as_strided(self.shape, self.stride())

    @property
    def data(self) -> torch.Tensor:
        return self.detach()

    @data.setter
    def data(self, value: torch.Tensor) -> None:
        paged = value if isinstance(value, Paged) else Paged.spilled(self.page.store, value)
        _DATA.__set__(self, paged)
        self.page = paged.page

    def tolist(self) -> Any:
        return self.read().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        values = self.read().numpy(force=force)
        values.flags.writeable = False  # a write to this copy would be lost without a word
        return values

    def __deepcopy__(self, memo: dict[int, Any]) -> torch.Tensor:
        start = int(self.storage_offset())
        copy = Paged(Page(self.page.store, self.page.runs(start, start + extent(self))), outline(self), self.device)
        return torch.nn.Parameter(copy, self.requires_grad) if isinstance(self, torch.nn.Parameter) else copy

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"Paged({[*self.shape]}, {self.dtype}, {self.device})"


def extent(tensor: torch.Tensor) -> int:
    """How many elements of storage lie from its first to its last."""
    reach = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    return reach + 1 if tensor.numel() else 0


def outline(tensor: torch.Tensor) -> torch.Tensor:
    """Its dtype, shape and strides, with no values."""
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")
