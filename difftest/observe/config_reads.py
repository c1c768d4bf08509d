"""Record which keys of a transformers config the code in this process reads as attributes."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

_CONFIG_MACHINERY = ("configuration_", "huggingface_hub", "dataclasses", "difftest")
"""Parts of the names of modules that go through all the keys, to validate, copy or print a config."""


def record(keys: set[str], counts: Callable[[FrameType], bool]) -> Callable[[], None]:
    """Add to `keys` each key that is read from a frame that `counts`. Return a function that stops this."""
    from transformers import PretrainedConfig

    original = PretrainedConfig.__getattribute__

    def get(config: Any, name: str) -> Any:
        if name[:1] != "_" and name not in keys and counts(sys._getframe(1)):
            keys.add(type(config).attribute_map.get(name, name))
        return original(config, name)

    PretrainedConfig.__getattribute__ = get
    return lambda: setattr(PretrainedConfig, "__getattribute__", original)


def in_engine(frame: FrameType) -> bool:
    module = frame.f_globals.get("__name__", "")
    return not any(part in module for part in _CONFIG_MACHINERY)


@contextmanager
def by_model_code() -> Iterator[set[str]]:
    """Yield a set that collects the keys that transformers' model code reads in the block."""
    keys: set[str] = set()
    stop = record(keys, _in_model_code)
    try:
        yield keys
    finally:
        stop()


def _in_model_code(frame: FrameType) -> bool:
    """Return whether the frame is in a model's own file, from transformers or from the checkpoint."""
    module = frame.f_globals.get("__name__", "")
    own = module.startswith(("transformers.models.", "transformers_modules.")) and "configuration_" not in module
    return own and frame.f_code.co_name != "_init_weights"
