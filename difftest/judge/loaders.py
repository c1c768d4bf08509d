"""Compare a setup that has another `load_format` with the same setup under the engine's default loader."""

from __future__ import annotations

from collections.abc import Iterator

from difftest.findings import Code
from difftest.judge.evidence import Evidence
from difftest.judge.rule import EPSILON
from difftest.judge.weight_faults import Fault, reference_name
from difftest.trace.capture import Inventory


def compared(evidence: Evidence) -> int:
    """Return the number of tensors that both loaders produced on the first rank."""
    return sum(len(ours.tensors.keys() & usual.tensors.keys()) for ours, usual in _pairs(evidence)[:1])


def faults(evidence: Evidence) -> Iterator[Fault]:
    """Yield each tensor that lost precision or changed value, and an attribute whose absence caused the crash."""
    for ours, usual in _pairs(evidence):
        for name, held in ours.tensors.items():
            before = usual.tensors.get(name)
            if before is None or (before.shape, before.checksum) == (held.shape, held.checksum):
                continue
            where = reference_name(evidence, name)
            subject = f"The engine's {'parameter' if before.parameter else 'buffer'} {name}"
            if _loses(before.dtype, held.dtype):
                kinds = ": complex before, and real after" if "complex" in before.dtype else ""
                problem = f"{{it}} is {before.dtype} under the default loader and {held.dtype} under this one{kinds}."
                point = evidence.plan.point_of(where or "")
                where = _name_under_point(evidence, point.name, name) if point and point.name == where else where
                code = Code.COMPLEX_MADE_REAL if kinds else Code.LOSSY_CAST
                # A real buffer may be rounded to the model's dtype before use anyway, so its cast is not certain.
                yield Fault(code, where or name, subject, problem, bool(kinds) or before.parameter)
            elif before.dtype == held.dtype:
                problem = "{it} holds other values than under the default loader."
                # A buffer may be scratch space that nothing has written yet.
                yield Fault(Code.CHANGED_WEIGHT, where, subject, problem, before.parameter)
        yield from _missing_attribute(evidence, ours, usual)


def _missing_attribute(evidence: Evidence, ours: Inventory, usual: Inventory) -> Iterator[Fault]:
    """Yield a fault if the engine crashed on an attribute that only the default loader sets.

    Other missing attributes are not faults, since a loader may skip initialisation that this model never needs.
    """
    crash = evidence.crash
    if crash is None or crash.attribute is None:
        return
    lacking = [
        module
        for module, names in usual.attributes.items()
        if crash.attribute in names and crash.attribute not in ours.attributes.get(module, [crash.attribute])
    ]
    for module in sorted(lacking, key=lambda module: not module.startswith(crash.module or ""))[:1]:
        problem = f'{{it}} has the attribute "{crash.attribute}" under the default loader, and lacks it under this one.'
        problem += f" So do {len(lacking) - 1} more modules." if len(lacking) > 1 else ""
        yield Fault(
            Code.MISSING_ATTRIBUTE, reference_name(evidence, module) or module, f"The engine's {module}", problem, True
        )


def _name_under_point(evidence: Evidence, point: str, name: str) -> str:
    """Rename the engine's tensor `name`, which is inside `point`, so that it starts with the point's name."""
    module = next((aligned.modules[point] for aligned in evidence.aligned if point in aligned.modules), name)
    return point + name.removeprefix(module)


def _pairs(evidence: Evidence) -> list[tuple[Inventory, Inventory]]:
    return [*zip(evidence.inventories, evidence.usual_inventories, strict=False)]


def _loses(before: str, after: str) -> bool:
    """Return whether a cast from dtype `before` to dtype `after` loses precision or the imaginary part."""
    if "complex" in before:
        return "complex" not in after
    return before in EPSILON and EPSILON.get(after, 0.0) > EPSILON[before]
