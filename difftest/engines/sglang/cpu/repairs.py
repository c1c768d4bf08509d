"""Applies every in-memory change to SGLang."""

import importlib

# Each forked engine would otherwise import these again. The registry imports every model file.
_PRELOADED = ("sglang.srt.entrypoints.engine", "sglang.srt.models.registry")


def install() -> None:
    for name in _PRELOADED:
        importlib.import_module(name)
