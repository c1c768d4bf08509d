"""What an engine's adapter provides in the process that sends the requests."""

from __future__ import annotations

import base64
import contextlib
import difflib
import importlib.metadata
import mimetypes
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

from difftest.errors import CouldNotTest
from difftest.trace.capture import Launch
from difftest.trace.plan import PlannedInput, ProcessorSetup

MediaSink = Callable[[list[Mapping[str, Any]]], None]
"""Takes the processor's outputs by name, one mapping an image."""


@dataclass(frozen=True)
class Request:
    id: str
    input: PlannedInput
    cache_salt: str
    """Only requests with the same salt may share a prefix cache."""
    keep_media: MediaSink
    """For an input with media: call this with the processor's tensors before the model runs."""


class Adapter(ABC):
    """Starts the engine when constructed. Its module imports nothing heavy until `preload` or then."""

    distribution: ClassVar[str]

    @classmethod
    def environment(cls, *, gpu: bool, fork: bool) -> dict[str, str]:
        """Variables to set before the engine is imported. A case's `env` wins over them."""
        return {}

    @classmethod  # noqa: B027
    def preload(cls) -> None:
        """Import, in a parent that only forks, what every start would import. With a GPU, only for transformers."""

    @classmethod
    def version(cls) -> str:
        return importlib.metadata.version(cls.distribution)

    @abstractmethod
    def __init__(self, launch: Launch) -> None: ...

    @abstractmethod
    def processor_setup(self) -> ProcessorSetup: ...

    @abstractmethod
    def token_ids(self, planned: PlannedInput) -> list[int]:
        """The ids of a prompt or chat without images, by the path that the engine's users take."""

    @abstractmethod
    def generate(self, requests: Sequence[Request]) -> None:
        """Run the requests in one batch, and force each input's `decode_ids` through decode.

        A text input is sent as its `ids`. An input with media comes alone, and goes through the engine's processor.
        """


class SupportsServed(Adapter):
    """An adapter that can also run its engine for `--served`."""

    @abstractmethod
    def serve(self, ids: list[int], steps: int) -> tuple[list[int], list[float | None]]:
        """Return `steps` greedy tokens and the log-probability of every token but the first, by the public API."""

    @abstractmethod
    def uses_graphs(self) -> bool:
        """Return whether the engine was started with CUDA graphs or compilation."""


def forced_tokens(planned: PlannedInput) -> list[int]:
    """An engine never feeds back the last token that it emits, so one more follows those that matter."""
    return [*(planned.decode_ids or []), planned.all_ids[-1]]


def messages_with(planned: PlannedInput, image_part: Callable[[str], dict[str, Any]]) -> list[dict[str, Any]]:
    """The input's messages, with each image as `image_part` spells its path."""
    paths = iter(planned.images)
    return [
        {**message, "content": [image_part(next(paths)) if part.get("type") == "image" else part for part in content]}
        if isinstance(content := message.get("content"), list)
        else message
        for message in planned.messages or []
    ]


def data_url(path: str) -> str:
    """The file as a client sends it, so that the engine does its own decoding."""
    kind = mimetypes.guess_type(path)[0] or "image/png"
    return f"data:{kind};base64,{base64.b64encode(Path(path).read_bytes()).decode()}"


def preload_modules(*modules: str) -> None:
    """For `preload`. Only a saving, so a module that this release lacks is passed over."""
    for module in modules:
        with contextlib.suppress(ImportError):
            importlib.import_module(module)


def on_cpu_route() -> bool:
    return os.environ.get("DIFFTEST_CPU_ROUTE") == "1"


def other_platform(group: str) -> bool:
    """Whether the environment has a vendor's platform plugin, which then carries the engine."""
    return any(not entry.value.startswith("difftest.") for entry in importlib.metadata.entry_points(group=group))


def describe_processor(tokenizer: Any, processor: Any) -> ProcessorSetup:
    images = getattr(processor, "image_processor", None)
    settings = images.to_dict() if images is not None and hasattr(images, "to_dict") else {}
    return ProcessorSetup(
        tokenizer=None if tokenizer is None else type(tokenizer).__name__,
        processor=None if processor is None else type(processor).__name__,
        image_settings={key: _plain(value) for key, value in settings.items() if not key.startswith("_")},
    )


def _plain(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {str(key): _plain(item) for key, item in value.items() if item is not None}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return value if value is None or isinstance(value, str | int | float) else str(value)


def check_arguments(engine: str, given: Collection[str], known: Collection[str]) -> None:
    """A misspelt argument is the case's fault, and must not read as a crash of the engine."""
    for name in given:
        if name not in known:
            hint = "".join(f' Did you mean "{match}"?' for match in difflib.get_close_matches(name, known, n=1))
            raise CouldNotTest(f'{engine} has no argument "{name}".{hint}')
