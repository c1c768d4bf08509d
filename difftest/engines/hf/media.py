"""Read media files as transformers' processors take them."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from difftest.engines.hf import audio
from difftest.errors import BadUsage, stop_if_exhausted
from difftest.trace.media import KINDS
from difftest.trace.plan import PlannedInput


@dataclass(frozen=True)
class Loaded:
    """An input's files of one kind, decoded."""

    items: list[Any]
    options: dict[str, Any] = field(default_factory=dict)
    """The processor's keyword arguments that go with them, such as a sampling rate."""


def load(planned: PlannedInput, processor: Any) -> dict[str, Loaded]:
    """Decode the input's files, by kind."""
    loaded = {}
    for name, paths in planned.media_by_kind.items():
        try:
            loaded[name] = _LOADERS[name](planned, processor)
        except (OSError, ValueError) as error:
            stop_if_exhausted(error)
            which = paths[0] if len(paths) == 1 else f"one of {', '.join(paths)}"
            raise BadUsage(f'Input "{planned.name}": {which} cannot be read as {KINDS[name].one} ({error}).') from error
    return loaded


def _images(planned: PlannedInput, processor: Any) -> Loaded:
    from transformers.image_utils import load_image

    return Loaded([*map(load_image, planned.images)])


def _audio(planned: PlannedInput, processor: Any) -> Loaded:
    rate = audio.extractor_of(processor).sampling_rate
    return Loaded([audio.read(path, rate) for path in planned.audio], {"sampling_rate": rate})


_LOADERS: dict[str, Callable[[PlannedInput, Any], Loaded]] = {"image": _images, "audio": _audio}
