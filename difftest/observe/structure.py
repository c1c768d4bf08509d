"""Find a model's blocks and their parts from the shape of its module tree, without relying on names."""

from __future__ import annotations

from collections.abc import Iterator

from torch import nn

from difftest.trace.plan import Point

CONTAINERS = (nn.ModuleList, nn.ModuleDict)


def has_parameters(module: nn.Module) -> bool:
    return next(module.parameters(), None) is not None


def is_bare_norm(module: nn.Module) -> bool:
    """Return whether the module is a norm without weights, the one kind of part that provenance cannot align."""
    return "norm" in type(module).__name__.lower() and not has_parameters(module)


def find_points(model: nn.Module, prefix: str = "") -> Iterator[Point]:
    """Yield each block of each stack, its parts, and each weighted module or bare norm outside the stacks."""
    for name, child in _children(model, prefix):
        if _is_stack(child):
            for layer, (block_name, block) in enumerate(_children(child, name)):
                yield Point(name=block_name, kind="block", layer=layer)
                for part in parts_of(block, block_name):
                    yield Point(name=part, kind="part", block=block_name, layer=layer)
        elif isinstance(child, CONTAINERS) or any(map(_is_stack, child.modules())):
            yield from find_points(child, name)
        elif has_parameters(child) or is_bare_norm(child):
            yield Point(name=name, kind="part")


def parts_of(block: nn.Module, prefix: str) -> Iterator[str]:
    for name, child in _children(block, prefix):
        if isinstance(child, CONTAINERS):
            yield from parts_of(child, name)
        elif has_parameters(child) or is_bare_norm(child):
            yield name


def _children(module: nn.Module, prefix: str) -> Iterator[tuple[str, nn.Module]]:
    for name, child in module.named_children():
        yield f"{prefix}.{name}".lstrip("."), child


def _is_stack(module: nn.Module) -> bool:
    """Return whether the module is a list of blocks with several weighted children, unlike a projector's linears."""
    return isinstance(module, nn.ModuleList) and any(
        sum(map(has_parameters, block.children())) > 1 for block in module.children()
    )
