"""The checkpoint under examination, with what earlier checks have learnt about it."""

from __future__ import annotations

from dataclasses import dataclass, field

from difftest.checkpoint.contents import Contents
from difftest.checkpoint.fit.blueprint import Blueprint
from difftest.checkpoint.fit.compare import Place
from difftest.checkpoint.fit.stored import Stored


@dataclass
class Subject:
    contents: Contents
    original: Contents | None
    text_only: bool
    trust_remote_code: bool
    blueprint: Blueprint | None = None
    """None if transformers cannot build it. After the tensor check, built with the fixes that it found."""
    weights: dict[str, Stored] = field(default_factory=dict)
    placed: dict[str, Place] = field(default_factory=dict)
    """The weights that fit their parameters, under their names in the files."""
