"""Match an engine's modules to the reference's points, by the checkpoint tensors that each holds."""

from __future__ import annotations

import inspect
from collections import defaultdict
from collections.abc import Iterable, Mapping

from torch import nn

from difftest.observe.crash import short_path
from difftest.observe.structure import CONTAINERS, find_points, has_parameters, is_bare_norm
from difftest.trace.capture import Aligned
from difftest.trace.plan import Plan, Point, within


class TensorOwners:
    """An index between an engine's modules and the checkpoint tensors that they or their descendants hold."""

    def __init__(self, destinations: Mapping[str, list[str]]) -> None:
        """Build the index. `destinations` maps a checkpoint tensor to every name under which the engine holds it."""
        self.tensors: dict[str, set[str]] = defaultdict(set)
        self.modules: dict[str, set[str]] = defaultdict(set)
        for tensor, names in destinations.items():
            for name in names:
                while name := name.rpartition(".")[0]:
                    self.tensors[name].add(tensor)
                    self.modules[tensor].add(name)


def align(model: nn.Module, tensor_owners: TensorOwners, plan: Plan) -> Aligned:
    """Find the engine's module for each point of the plan, or the reason why there is none."""
    modules = dict(model.named_modules(remove_duplicate=False))
    aligned = Aligned()
    if plan.reference is None:
        # A pipeline stage has empty placeholders for the other stages' blocks.
        blocks = _blocks_without_reference(model, plan.layers)
        aligned.modules = {name: name for name in blocks if has_parameters(modules[name])}
    for point in plan.points:  # a block comes before its parts
        found = _by_weights(point, tensor_owners, plan, modules, aligned) or _by_order(point, plan, modules, aligned)
        found = found or _unloaded(point, tensor_owners, plan, modules, aligned)
        if found:
            aligned.modules[point.name] = found
        else:
            loaded = any(tensor in tensor_owners.modules for tensor in point.tensors)
            aligned.unaligned[point.name] = (
                "The engine has no module that holds just these weights."
                if loaded
                else "None of its weights could be followed into the engine."
            )
    aligned.classes = {point: _describe(type(modules[name])) for point, name in aligned.modules.items()}
    for place, name in aligned.modules.items():
        if held := rotary_classes(modules[name].children()):
            aligned.rotary[place] = held[0]
    return aligned


def rotary_classes(modules: Iterable[nn.Module]) -> list[str]:
    """Return the class, file and line of each kind of rotary embedding among `modules`."""
    tables = ("cos_sin_cache", "long_short_cos_sin_cache")  # the second is LongRoPE's
    rotary = (module for module in modules if any(hasattr(module, name) for name in tables))
    return sorted({_describe(type(module), "__init__") for module in rotary})


def _by_weights(
    point: Point, tensor_owners: TensorOwners, plan: Plan, modules: Mapping[str, nn.Module], aligned: Aligned
) -> str | None:
    """Return the module that holds exactly the point's checkpoint tensors, inside the point's block, or None."""
    wanted = {tensor for tensor in point.tensors if tensor in tensor_owners.modules}
    if not wanted or not all(tensor in plan.parameters for tensor in wanted):
        return None
    block = aligned.modules.get(point.block or "")
    candidates = [
        name
        for name in tensor_owners.modules[min(wanted)]
        if wanted <= tensor_owners.tensors[name]
        and all(tensor in wanted for tensor in tensor_owners.tensors[name] if tensor in plan.parameters)
        and name in modules
        and not isinstance(modules[name], CONTAINERS)
        and (block is None or name.startswith(block + "."))
    ]

    def preference(name: str) -> tuple[bool, int, str]:
        """Rank wrappers that hold the same weights: prefer a list's member for a block, and then the outermost."""
        listed = isinstance(modules[name.rpartition(".")[0]], CONTAINERS)
        return point.kind == "block" and not listed, name.count("."), name

    return min(candidates, key=preference, default=None)


def _by_order(point: Point, plan: Plan, modules: Mapping[str, nn.Module], aligned: Aligned) -> str | None:
    """Match a norm without weights by its order, if both models have equally many under the same parent."""
    if point.tensors:
        return None
    blocks = [aligned.modules.get(p.name) for p in plan.points if p.kind == "block" and p.tower == point.tower]
    last = blocks[-1] if blocks else None
    parent = aligned.modules.get(point.block) if point.block else last and last.rsplit(".", 2)[0]
    if parent not in modules or parent is None:
        return None
    ours = [p.name for p in plan.points if (p.block, p.tower, p.tensors) == (point.block, point.tower, [])]
    theirs = [f"{parent}.{name}" for name, child in modules[parent].named_children() if is_bare_norm(child)]
    return theirs[ours.index(point.name)] if len(ours) == len(theirs) else None


def _unloaded(
    point: Point, tensor_owners: TensorOwners, plan: Plan, modules: Mapping[str, nn.Module], aligned: Aligned
) -> str | None:
    """Match a part whose tensors were all skipped with a child of its block that has parameters and got no tensor.

    That is the child of the same name, or else the only one, if no other part of the block was skipped.
    """
    if (block := aligned.modules.get(point.block or "")) is None:
        return None
    parts = (part for part in plan.points if part.block == point.block and part.tensors)
    skipped = [part.name for part in parts if not any(tensor in tensor_owners.modules for tensor in part.tensors)]
    if point.name not in skipped:
        return None
    children = {f"{block}.{name}": child for name, child in modules[block].named_children()}
    empty = [name for name, child in children.items() if [*child.parameters()] and not tensor_owners.tensors.get(name)]
    if (same := block + point.name.removeprefix(point.block or "")) in empty:
        return same
    return empty[0] if len(empty) == len(skipped) == 1 else None


def _blocks_without_reference(model: nn.Module, layers: int | None) -> list[str]:
    """Return the blocks of the last stack that has `layers` of them, for a run without a reference."""
    stacks: dict[str, list[str]] = defaultdict(list)
    for point in find_points(model):
        if point.kind == "block":
            stacks[point.name.rpartition(".")[0]].append(point.name)
    return next((blocks for blocks in reversed(stacks.values()) if len(blocks) == layers), [])


def points_holding(module: str, aligned: Aligned) -> list[str]:
    """Return the innermost point that contains an engine's module, as a list of one point or none."""
    around = [point for point, name in aligned.modules.items() if within(module, name)]
    return sorted(around, key=lambda point: len(aligned.modules[point]))[-1:]


def _describe(kind: type, method: str = "forward") -> str:
    code = getattr(inspect.unwrap(getattr(kind, method, kind)), "__code__", None)
    place = f", {short_path(code.co_filename)}:{code.co_firstlineno}" if code else ""
    return kind.__name__ + place
