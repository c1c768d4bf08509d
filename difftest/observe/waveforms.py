"""Record or replace the samples that transformers' audio feature extractors are given."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np

from difftest.observe.wrapping import wrapped

KEY = "waveform."
"""With a clip's number, its key among an input's saved processor outputs."""

Listener = Callable[[np.ndarray], np.ndarray | None]
"""A callback that receives one mono clip, and may return another to take its place."""


@contextmanager
def listening(listener: Listener) -> Iterator[None]:
    """Pass each clip to `listener`, after it was decoded and resampled and before its features are computed."""
    from transformers.feature_extraction_sequence_utils import SequenceFeatureExtractor

    inside: list[Any] = []

    def heard(given: Any) -> Any:
        if isinstance(given, list | tuple) and not any(isinstance(item, float) for item in given[:1]):
            return [heard(item) for item in given]
        if getattr(given, "ndim", None) not in (1, 2):
            return given
        if given.ndim == 2:  # a batch of clips
            rows = [heard(row) for row in given]
            return _like(given, np.stack(rows)) if len({len(row) for row in rows}) == 1 else given
        other = listener(np.array(given.cpu() if hasattr(given, "cpu") else given, dtype=np.float32))
        return given if other is None else _like(given, other)

    def extract(original: Any, extractor: Any, *args: Any, **kwargs: Any) -> Any:
        if inside:  # a subclass calls its parent
            return original(extractor, *args, **kwargs)
        if args:
            args = (heard(args[0]), *args[1:])
        elif (first := [*inspect.signature(original).parameters][1]) in kwargs:
            kwargs[first] = heard(kwargs[first])
        inside.append(extractor)
        try:
            return original(extractor, *args, **kwargs)
        finally:
            inside.pop()

    with ExitStack() as stack:
        for kind in _subclasses(SequenceFeatureExtractor):
            if "__call__" in vars(kind):
                stack.enter_context(wrapped(kind, "__call__", extract))
        yield


def _like(given: Any, values: np.ndarray) -> Any:
    return given.new_tensor(values) if hasattr(given, "new_tensor") else values


def _subclasses(parent: Any) -> set[type]:
    return {kind for child in parent.__subclasses__() for kind in (child, *_subclasses(child))}
