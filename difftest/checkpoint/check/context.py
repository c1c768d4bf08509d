"""The state that the checks share: the checkpoint, and what earlier checks found out about it."""

from __future__ import annotations

from dataclasses import dataclass, field

from difftest.checkpoint.contents import Contents
from difftest.checkpoint.matching.compare import Placement
from difftest.checkpoint.matching.meta_model import MetaModel
from difftest.checkpoint.matching.stored import Weight


@dataclass
class Context:
    contents: Contents
    original: Contents | None
    text_only: bool
    trust_remote_code: bool
    meta: MetaModel | None = None
    """The model, or None if transformers cannot build it. The tensor check rebuilds it with its config fixes."""
    weights: dict[str, Weight] = field(default_factory=dict)
    placed: dict[str, Placement] = field(default_factory=dict)
    """The weights that match their parameters, by their names in the files."""
