"""The records of LoRA adapters: what they hold, and what an engine made of them."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal

from difftest.trace import keys

Role = Literal["linear", "embedding", "head", "copy"]
"""What an adapter changes. A ``copy`` is a whole module, from `modules_to_save`."""
MIXED, AGAIN = "mixed", "again"
"""The values of `PlannedInput.adapter_test`. Each such request has another adapter, and `AGAIN` may hit a cache."""


@dataclass(kw_only=True)
class AdaptedModule:
    """One module of the reference that an adapter changes."""

    name: str
    role: Role
    tensors: list[str] = field(default_factory=list)
    """The base checkpoint's tensors that load into it."""
    scale: float = 1.0
    """The factor that peft puts on ``B @ A``."""
    scaled_by: list[str] = field(default_factory=list)
    """The keys of adapter_config.json that make `scale` differ from ``lora_alpha / r``."""
    tower: bool = False


@dataclass(kw_only=True)
class LoraAdapter:
    """An adapter in peft's layout. The reference pass fills in the fields after `folder`."""

    name: str
    folder: str
    rank: int = 0
    """The largest rank of any module."""
    scale: float = 1.0
    """``lora_alpha / r``."""
    modules: list[AdaptedModule] = field(default_factory=list)
    factors: str = ""
    """A safetensors file with each module's matrices, under the keys of `factor_keys`."""
    loaded_by: str = ""
    """The library that applies it in the reference, such as ``peft 0.22.0``."""


def factor_keys(module: str) -> tuple[str, str]:
    """Return the keys of a module's A [rank, inputs], and of its B [outputs, rank] times its scale."""
    return keys.join(module, "A"), keys.join(module, "B")


@dataclass(kw_only=True)
class HeldUpdate:
    """One rank's update ``scale * B @ A`` for one adapted module, measured against the reference's."""

    module: str
    holder: str
    """The engine's module, with the rows of a fused layer."""
    factor: float = 1.0
    """The multiple of the reference's update that is closest to it."""
    error: float = 0.0
    """What is left after that, relative to the reference's update."""
    unread: str | None = None
    """Why it could not be measured."""


@dataclass(kw_only=True)
class LoadedAdapters:
    """What one rank held in its adapter slots when it ran each adapter."""

    rank: int
    updates: dict[str, list[HeldUpdate]] = field(default_factory=dict)
    """Adapter -> its updates. A module is absent if the rank has no place for it."""
    advice: dict[str, str] = field(default_factory=dict)
    """A `Role`, or ``tower`` -> what makes this engine apply such an update, where it is off."""


@dataclass(kw_only=True)
class SwappedReplay:
    """The replay of one input with another adapter than its own, or with none."""

    input: str
    adapter: str | None
    errors: dict[str, float] = field(default_factory=dict)
    """``point|side`` -> the root mean square of its error."""
    differing: list[str] = field(default_factory=list)
    """The keys of `errors` that are beyond rounding."""
    fitting: list[str] = field(default_factory=list)
    """The keys whose first wrong row, in the replay with the input's own adapter, is right in this one."""
