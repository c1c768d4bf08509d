"""Check where each checkpoint tensor ended up, whether it changed after loading, and what was never written."""

from __future__ import annotations

import math
from collections.abc import Iterator

import torch

from difftest.observe.changed_values import ChangedValues
from difftest.observe.provenance import Fingerprint, Provenance, Region
from difftest.observe.steps import dtype_name


def held_tensors(model: torch.nn.Module) -> Iterator[tuple[str, torch.Tensor]]:
    """Yield the model's parameters, buffers, and tensors kept as plain attributes, by name."""
    for prefix, module in model.named_modules():
        for name, value in (*module._parameters.items(), *module._buffers.items(), *vars(module).items()):
            if isinstance(value, torch.Tensor) and value.layout == torch.strided:
                yield f"{prefix}.{name}".lstrip("."), value


class Audit:
    """The audit of a model's weights. Create it right after loading, and call `verify` after the case's patch."""

    def __init__(self, model: torch.nn.Module, provenance: Provenance, dtype: torch.dtype) -> None:
        self._model, self._provenance = model, provenance
        self.arrivals = arrivals = provenance.arrivals
        self.changed = ChangedValues()
        held = dict(held_tensors(model))
        for name, tensor in held.items():
            for source in provenance.sources(tensor):
                arrivals[source].parameters.append(name)
                if _lossy(getattr(torch, arrivals[source].dtype), tensor.dtype, dtype):
                    arrivals[source].cast = dtype_name(tensor)
        for source in provenance.scalars & arrivals.keys():
            arrivals[source].parameters = arrivals[source].parameters or ["a number"]
        # Some loaders replace a parameter as they go, to quantise it. Only those left in place can be checked.
        self._in_place = {name for name, t in provenance.targets.items() if name in held and held[name].is_set_to(t)}
        shares = {n: _unwritten_share(n, provenance) for n, _ in model.named_parameters() if n in self._in_place}
        self.unwritten = {
            name: share for name, share in shares.items() if share > 0 and not _is_computed_later(name, held)
        }

    def verify(self) -> None:
        """Record where each checkpoint tensor was written, and whether its values or dtype have changed since."""
        held = dict(held_tensors(self._model))
        for name in sorted(self._in_place):
            before, now = self._provenance.targets[name], held.get(name)
            for delivery in self._provenance.deliveries[name]:
                change = _change(delivery.region, delivery.fingerprint, before, now)
                for source in delivery.sources:
                    if change:
                        values = _values(delivery.region, before, now) if len(delivery.sources) == 1 else None
                        self.changed.add(source, delivery.fingerprint.checksum, values)
                    arrival = self.arrivals[source]
                    arrival.slices.append(name + _indices(delivery.region, before))
                    arrival.changed = arrival.changed or change
                    if now is not None and now.dtype != before.dtype and _lossy(before.dtype, now.dtype, before.dtype):
                        arrival.cast = dtype_name(now)


def _unwritten_share(name: str, provenance: Provenance) -> float:
    target = provenance.targets[name]
    if not target.is_floating_point() or target.numel() == 1:
        return 0.0  # indices and single scales have defaults
    share = 1 - sum(math.prod(region.shape) for region in provenance.written[name]) / target.numel()
    return 0.0 if share > 0 and _is_zero_filled(name, target, provenance.written[name]) else share


def _is_zero_filled(name: str, target: torch.Tensor, written: set[Region]) -> bool:
    """Return whether the loader left only zeros that a kernel expects: each expert's padding, or an optional bias."""
    # Of a fused bias, the checkpoint may lack a part, as Whisper's lacks the keys'.
    if (target.ndim < 2 and not (written and name.endswith("bias"))) or not target.is_contiguous():
        return False
    mask = torch.zeros_like(target, dtype=torch.bool)
    for region in written:
        region.cut_from(mask).fill_(True)
    expected = name.endswith("bias") or bool(mask.flatten(1).any(1).all())
    return expected and not bool(target[~mask].view(torch.uint8).any())


def _is_computed_later(name: str, held: dict[str, torch.Tensor]) -> bool:
    """Return whether this is the scale of a weight that was loaded as floats, which the engine will quantise."""
    weight = held.get(name.removesuffix("_scale")) if name.endswith("weight_scale") else None
    return weight is not None and weight.is_floating_point() and weight.itemsize > 1


def _lossy(stored: torch.dtype, held: torch.dtype, run: torch.dtype) -> bool:
    """Return whether a cast from `stored` to `held` loses more than a cast to the run's dtype would."""
    if stored.is_complex:
        return not held.is_complex
    if not stored.is_floating_point or not held.is_floating_point or held.itemsize == 1:
        return False  # quantisation on load happens only on request
    return held != stored and torch.finfo(held).eps > max(torch.finfo(stored).eps, torch.finfo(run).eps)


def _change(region: Region, loaded: Fingerprint, before: torch.Tensor, now: torch.Tensor | None) -> str | None:
    """Describe how a region of a parameter has changed since it was loaded, or return None."""
    if (values := _values(region, before, now)) is None:
        return None if now is None else f"its shape went from {list(before.shape)} to {list(now.shape)}"
    current = Fingerprint.of(values)
    if current.checksum == loaded.checksum:
        return None
    if not math.isfinite(current.norm):
        return "it now holds NaN or infinity"
    ratio = current.norm / loaded.norm if loaded.norm else 1.0
    return f"its norm is {ratio:.4g} times what was loaded" if abs(ratio - 1) > 1e-3 else "some of its values differ"


def _values(region: Region, before: torch.Tensor, now: torch.Tensor | None) -> torch.Tensor | None:
    """Return what a region of a parameter holds now, or None if the parameter is gone or has another size."""
    if now is None or now.numel() != before.numel():
        return None
    if not now.is_set_to(before):
        now = torch.empty_like(before).copy_(now.detach().reshape(before.shape))
    return region.cut_from(now)


def _indices(region: Region, whole: torch.Tensor) -> str:
    """Format a region as ``[128:192]`` or ``[3, 0:64]``. Return "" for the full parameter or an irregular region."""
    shape = (1,) * (whole.ndim - len(region.shape)) + region.shape
    if len(shape) != whole.ndim or not whole.is_contiguous():
        return ""
    parts, rest = [], region.offset
    for size, full, step in zip(shape, whole.shape, whole.stride(), strict=True):
        start, rest = divmod(rest, step)
        parts.append(":" if size == full else str(start) if size == 1 else f"{start}:{start + size}")
    while parts and parts[-1] == ":":
        parts.pop()
    return f"[{', '.join(parts)}]" if parts else ""
