"""Give an engine arguments that difftest does not see, and so does not apply to the reference too."""

from __future__ import annotations

import functools
import importlib
from typing import Any

_CONSTRUCTORS = {"vllm": ("vllm", "LLM"), "sglang": ("sglang.srt.entrypoints.engine", "Engine")}


def add_unseen(engine: str, arguments: dict[str, Any]) -> None:
    """Call this from a patch's `before_start`."""
    module, name = _CONSTRUCTORS[engine]
    kind = getattr(importlib.import_module(module), name)
    original = kind.__init__

    @functools.wraps(original)
    def with_arguments(self: Any, *args: Any, **kwargs: Any) -> None:
        original(self, *args, **kwargs | arguments)

    kind.__init__ = with_arguments
