"""Follow each checkpoint tensor through an engine's loader, by watching torch's operations."""

from __future__ import annotations

import zlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakIdKeyDictionary

from difftest.observe.crash import crash_context
from difftest.observe.steps import dtype_name
from difftest.observe.wrapping import wrapped
from difftest.trace.capture import Arrival

_FROM_PARAMETER = "\0parameter"
_SHAPE_ONLY = ("empty_like", "zeros_like", "ones_like", "full_like", "new_empty", "new_zeros", "new_ones", "new_full")


class Region(NamedTuple):
    """The position of a strided view within a tensor's storage."""

    offset: int
    shape: tuple[int, ...]
    stride: tuple[int, ...]

    @classmethod
    def of(cls, view: torch.Tensor, base: torch.Tensor | None = None) -> Region:
        start = 0 if base is None else base.storage_offset()
        return cls(int(view.storage_offset() - start), tuple(view.shape), view.stride())

    def cut_from(self, base: torch.Tensor) -> torch.Tensor:
        return base.detach().as_strided(self.shape, self.stride, base.storage_offset() + self.offset)


class Fingerprint(NamedTuple):
    """A checksum of a tensor's bytes, and the norm of a sample of its values."""

    checksum: int
    norm: float

    @classmethod
    def of(cls, values: torch.Tensor) -> Fingerprint:
        flat = values.detach().cpu().contiguous().reshape(-1)
        sample = flat[:: 1 + len(flat) // 65521]
        norm = float(sample.float().norm()) if flat.is_floating_point() else 0.0
        return cls(zlib.crc32(flat.view(torch.uint8).numpy().data), norm)


@dataclass
class Delivery:
    """Values of checkpoint tensors, written into one region of a parameter."""

    sources: frozenset[str]
    region: Region
    fingerprint: Fingerprint


class Provenance(TorchDispatchMode):
    """A dispatch mode that tags storages with their source checkpoint tensors. It keeps no loaded tensor alive."""

    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.arrivals: dict[str, Arrival] = {}
        self.deliveries: dict[str, list[Delivery]] = defaultdict(list)
        self.written: dict[str, set[Region]] = defaultdict(set)
        self.scalars: set[str] = set()
        """Tensors that the loader turned into Python numbers."""
        self.targets = {
            name: tensor.detach()
            for name, tensor in (*model.named_parameters(), *model.named_buffers())
            if tensor.numel() and not tensor.is_meta
        }
        self._tags = WeakIdKeyDictionary()
        self._originals = WeakIdKeyDictionary()
        self._target_names = WeakIdKeyDictionary()
        for name, tensor in self.targets.items():
            self._target_names.setdefault(tensor.untyped_storage(), []).append(name)

    def follow(self, weights: Iterable[tuple[str, torch.Tensor]]) -> Iterator[tuple[str, torch.Tensor]]:
        """Yield a tagged copy of each checkpoint tensor."""
        for name, stored in weights:
            crash_context.tensor = name
            tensor = stored.clone()  # tensors from one file can share a memory-mapped storage
            dtype = dtype_name(tensor)
            self.arrivals[name] = Arrival(numel=tensor.numel(), dtype=dtype, zero=tensor.ndim == 1 and _is_zero(tensor))
            if tensor.ndim == 1 and tensor.dtype == torch.int32:
                self.arrivals[name].ascending = _is_ascending(stored)
            self._tags[tensor.untyped_storage()] = {name}
            self._originals[tensor.untyped_storage()] = name
            yield name, tensor
        crash_context.tensor = None

    @contextmanager
    def watching(self) -> Iterator[None]:
        # A dispatch mode applies to one thread only, and some loaders copy in a thread pool.
        with self, wrapped(ThreadPoolExecutor, "submit", _run_inline):
            yield

    def sources(self, tensor: torch.Tensor) -> set[str]:
        return self._tags_of(tensor) - {_FROM_PARAMETER}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        operation = func.overloadpacket.__name__
        if func.is_view or operation in _SHAPE_ONLY:
            return result
        outputs = _tensors(result) or _written(func, args, kwargs or {})
        inputs = _tensors((args[1:] if operation in ("copy_", "fill_") else args, kwargs))
        tags: set[str] = set()
        for tensor in inputs:
            tags |= self._tags_of(tensor)
            if (name := self._originals.get(tensor.untyped_storage())) is not None:
                self.arrivals[name].read[str(tuple(Region.of(tensor)))] = tensor.numel()
        if operation == "_local_scalar_dense":
            self.scalars |= tags
        for tensor in outputs:
            if func._schema.is_mutable and tensor.untyped_storage() in self._target_names:
                self._note_write(tensor, tags)
            elif tags:
                self._tags.setdefault(tensor.untyped_storage(), set()).update(tags)
        return result

    def _tags_of(self, tensor: torch.Tensor) -> set[str]:
        return self._tags.get(tensor.untyped_storage(), set())

    def _note_write(self, view: torch.Tensor, tags: set[str]) -> None:
        """Record a write to `view`, which is part of a parameter or buffer, of values that derive from `tags`."""
        self._tags.setdefault(view.untyped_storage(), {_FROM_PARAMETER}).update(tags)
        names = self._target_names[view.untyped_storage()]
        starts = {name: self.targets[name].data_ptr() for name in names}
        name = max(names, key=lambda name: (starts[name] <= view.data_ptr(), starts[name], self.targets[name].numel()))
        target = self.targets[name]
        view = view if view.dtype == target.dtype else target
        region = Region.of(view, target)
        self.written[name].add(region)
        if tags and _FROM_PARAMETER not in tags:
            kept = [d for d in self.deliveries[name] if (d.sources, d.region) != (tags, region) and view is not target]
            self.deliveries[name] = [*kept, Delivery(frozenset(tags), region, Fingerprint.of(view))]
        elif view.numel():  # the loader transforms what it has loaded, such as A = -exp(A_log)
            for delivery in self.deliveries[name]:
                if _overlap(delivery.region, region):
                    delivery.fingerprint = Fingerprint.of(delivery.region.cut_from(target))


def _overlap(first: Region, second: Region) -> bool:
    def end(region: Region) -> int:
        return region.offset + sum((size - 1) * step for size, step in zip(region.shape, region.stride, strict=True))

    return first.offset <= end(second) and second.offset <= end(first)


def _tensors(tree: Any) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor) and leaf.layout == torch.strided]


def _written(func: Any, args: Any, kwargs: dict[str, Any]) -> list[torch.Tensor]:
    """Return the arguments that an operator fills. The engines' quantising kernels return nothing."""
    given = dict(zip((argument.name for argument in func._schema.arguments), args, strict=False)) | kwargs
    return _tensors([given.get(a.name) for a in func._schema.arguments if a.alias_info and a.alias_info.is_write])


def _is_ascending(tensor: torch.Tensor) -> bool:
    return bool((tensor.diff() >= 0).all())


def _is_zero(tensor: torch.Tensor) -> bool:
    return not bool(tensor.contiguous().view(torch.uint8).any())


def _run_inline(original: Any, pool: Any, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
    future: Future[Any] = Future()
    future.set_result(function(*args, **kwargs))
    return future
