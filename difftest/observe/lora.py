"""Measure what an engine holds in an adapter's slot against the adapter as peft loaded it."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import cached_property

import torch
from safetensors.torch import load_file

from difftest.errors import Unreadable
from difftest.observe.probe import Probe
from difftest.observe.submodules.taps import output_columns
from difftest.trace import records
from difftest.trace.capture import Loaded
from difftest.trace.lora import AdaptedModule, HeldUpdate, LoadedAdapters, LoraAdapter, Role, factor_keys

_TRIALS = 8
"""The number of random inputs on which two updates are compared. Their full matrices are as large as the weights."""

Pairs = list[tuple[torch.Tensor, torch.Tensor]]
"""A [rank, inputs] and the scaled B [outputs, rank] for each part of a fused layer, in the order of its outputs."""


@dataclass(frozen=True)
class Slot:
    """One adapter's slot in one of an engine's modules."""

    module: str
    role: Role
    read: Callable[[], Pairs] = field(repr=False)
    """It may raise `Unreadable`."""


class AdapterAudit:
    """The record of one rank's adapters. An engine's hooks call `running` in each step, for each adapter in it."""

    def __init__(self, probe: Probe, advice: dict[str, str]) -> None:
        self._probe = probe
        self._adapters = {adapter.name: adapter for adapter in probe.launch.adapters}
        self._record = LoadedAdapters(rank=probe.rank, advice=advice)
        self._occupants: dict[int, str] = {}

    def running(self, name: str, index: int, slots: Callable[[], Iterable[Slot]]) -> None:
        """Measure the adapter in slot `index`, if it has been loaded there since the last call."""
        before, self._occupants[index] = self._occupants.get(index), name
        if before == name or name not in self._adapters:
            return
        worst = {update.module: update for update in self._record.updates.get(name, ())}
        for update in self._measure(self._adapters[name], [*slots()]):
            worst[update.module] = max(worst.get(update.module, update), update, key=_distance)
        self._record.updates[name] = [*worst.values()]
        records.write(self._probe.root / f"lora-{self._probe.rank}.json", self._record)

    @cached_property
    def _loaded(self) -> Loaded:
        return records.read(self._probe.root / f"loaded-{self._probe.rank}.json", Loaded)

    def _measure(self, adapter: LoraAdapter, slots: list[Slot]) -> Iterable[HeldUpdate]:
        factors, owners = load_file(adapter.factors), self._probe.tensor_owners
        for module in (module for module in adapter.modules if module.role != "copy"):
            # A slot belongs to a linear layer if its module holds that layer's base weight.
            holders = {name for tensor in module.tensors for name in owners.modules.get(tensor, ())}
            found = [s for s in slots if s.role == module.role and (s.role != "linear" or s.module in holders)]
            if found:
                a, b = (factors[key] for key in factor_keys(module.name))
                yield self._compare(module, max(found, key=lambda slot: len(slot.module)), a, b)

    def _compare(self, module: AdaptedModule, slot: Slot, a: torch.Tensor, b: torch.Tensor) -> HeldUpdate:
        rows = output_columns(self._loaded, set(module.tensors)) if module.role == "linear" else None
        update = HeldUpdate(module=module.name, holder=slot.module + (f"[{rows.start}:{rows.stop}]" if rows else ""))
        try:
            update.factor, update.error = closest(
                slot.read(), rows or slice(None), a, b, padded=module.role != "linear"
            )
        except Unreadable as error:
            update.unread = str(error)
        return update


def closest(pairs: Pairs, rows: slice, a: torch.Tensor, b: torch.Tensor, *, padded: bool) -> tuple[float, float]:
    """Return the `HeldUpdate.factor` and `error` of the engine's `rows`, against the shard of ``b @ a`` that fits best.

    With `padded`, the engine's matrices may be larger than the reference's, as they are for a padded vocabulary.
    """
    width = min(pairs[0][0].shape[1], a.shape[1]) if padded else pairs[0][0].shape[1]
    trial = torch.randn(width, _TRIALS, generator=torch.Generator().manual_seed(0), dtype=torch.float64, device="cpu")
    held = torch.cat(
        [their_b.cpu().double() @ (their_a[:, :width].cpu().double() @ trial) for their_a, their_b in pairs]
    )
    held = held[: len(b)] if padded else held[rows]
    if not held.any():
        return 0.0, 0.0
    if not held.isfinite().all():
        return 1.0, 1.0
    if a.shape[1] % width or len(b) % len(held):
        raise Unreadable(f"The engine holds it as {[len(held), width]}, which is no shard of {[len(b), a.shape[1]]}.")
    fits = []
    for a_shard in a.double().split(width, 1):
        for wanted in (b.double() @ (a_shard @ trial)).split(len(held)):
            if size := float(wanted.norm()):
                factor = float((held * wanted).sum()) / size**2
                fits.append((factor, float((held - factor * wanted).norm()) / size))
    return min(fits, key=lambda fit: fit[1], default=(1.0, 1.0))


def _distance(update: HeldUpdate) -> float:
    return abs(update.factor - 1) + update.error
