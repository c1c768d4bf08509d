"""The interface of an engine adapter, and the code that adapters share."""

from __future__ import annotations

import base64
import contextlib
import copy
import difflib
import importlib.metadata
import json
import mimetypes
import os
import sys
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from functools import cache
from pathlib import Path
from types import SimpleNamespace
from typing import Any, ClassVar

from difftest.cpu import on_cpu_route
from difftest.engines.pooling import Pooler
from difftest.engines.reload import Updater
from difftest.engines.request import Request
from difftest.engines.sampling import SamplingClient
from difftest.errors import CouldNotTest, Unreadable
from difftest.trace.capture import Launch
from difftest.trace.media import KINDS
from difftest.trace.plan import EngineLimits, PlannedInput, ProcessorSetup, within
from difftest.trace.video import Frames


class Adapter(ABC):
    """A running engine, in the process that sends it requests. The constructor starts the engine.

    An adapter's module must defer heavy imports until `preload` or the constructor.
    """

    distribution: ClassVar[str]
    serves_lora: ClassVar[bool] = False
    """Whether it loads `Launch.adapters`, and runs each input with its `adapter`."""

    @classmethod
    def environment(cls, *, gpu: bool, fork: bool) -> dict[str, str]:
        """Return the environment variables to set before the engine is imported. A case's `env` overrides them."""
        return {}

    @classmethod  # noqa: B027
    def preload(cls) -> None:
        """Import the engine in the worker, so that forked sessions start quickly.

        On a GPU, this is called only for transformers.
        """

    @classmethod
    def version(cls) -> str:
        return importlib.metadata.version(cls.distribution)

    @classmethod
    def implements(cls, architecture: str) -> bool:
        """Return whether the engine has code of its own for this class of model."""
        return True

    @classmethod
    def architectures(cls) -> list[str]:
        """Return the classes of model that the engine registers, for `difftest hunt`."""
        raise CouldNotTest(f"difftest has no list of the architectures of {cls.distribution}.")

    @abstractmethod
    def __init__(self, launch: Launch) -> None: ...

    def limits(self) -> EngineLimits:
        """Return the limits that size the stress workload. The default is an engine without a scheduler."""
        return EngineLimits()

    def start_job(self) -> None:  # noqa: B027
        """Forget any media from earlier jobs, so that the processor and the towers run again."""

    @abstractmethod
    def processor_setup(self) -> ProcessorSetup: ...

    @abstractmethod
    def token_ids(self, planned: PlannedInput) -> list[int]:
        """Tokenise a prompt or a chat without media, through the code path that the engine's users take."""

    @abstractmethod
    def generate(self, requests: Sequence[Request]) -> None:
        """Run the requests in one batch, and force each input's `decode_ids` through decode.

        A text input is sent as its `ids`. An input with media goes through the engine's processor. It comes alone,
        unless `limits` says that the engine does not chunk a lone request, or the task is `transcribe`.
        """

    def video_frames(self, planned: PlannedInput) -> list[Frames]:
        """Return the frames that the engine takes from each video of an input, or nothing if it decodes none."""
        return []

    def pooler(self, launch: Launch) -> Pooler:
        """Return the engine's API for a model that embeds, classifies or scores."""
        raise CouldNotTest(f'difftest cannot test the task "{launch.task}" on {self.distribution}.')

    def updater(self, launch: Launch) -> Updater:
        """Return the engine's live-update API, for a case with `reload`."""
        raise CouldNotTest(f'difftest cannot update the weights of a running {self.distribution}. Remove "reload".')

    def sampling(self, launch: Launch, env: list[str]) -> SamplingClient:
        """Return a client for the output stage. `env` names the environment variables that the case sets."""
        raise Unreadable(f"difftest does not check the sampling of {self.distribution}.")


class SupportsServed(Adapter):
    """An adapter that can also run its engine for `--served`."""

    @abstractmethod
    def serve(self, ids: list[int], steps: int, adapter: str | None = None) -> tuple[list[int], list[float | None]]:
        """Return `steps` greedy tokens and the log-probability of every token but the first, by the public API."""

    def serve_image(self, prompt: str, image: str, steps: int) -> tuple[list[int], list[float]]:
        """Return `steps` greedy tokens and their log-probabilities for a prompt with an image, by the public API."""
        raise CouldNotTest(f"difftest cannot send {self.distribution} an image without hooks.")

    @abstractmethod
    def uses_graphs(self) -> bool:
        """Return whether the engine was started with CUDA graphs or compilation."""


def forced_tokens(planned: PlannedInput) -> list[int]:
    """Return the tokens to force, plus a final dummy, because an engine never feeds back its last token."""
    return [*(planned.decode_ids or []), planned.all_ids[-1]]


def messages_with(planned: PlannedInput, parts: Mapping[str, Sequence[dict[str, Any]]]) -> list[dict[str, Any]]:
    """Return the input's messages, with each placeholder of a kind of media replaced by the next of its `parts`."""
    left = {kind: iter(given) for kind, given in parts.items()}
    return [
        {**message, "content": [next(left[part["type"]]) if part.get("type") in left else part for part in content]}
        if isinstance(content := message.get("content"), list)
        else message
        for message in planned.messages or []
    ]


def chat_request(planned: PlannedInput) -> dict[str, Any]:
    """Return the fields of a chat as an OpenAI client sends them. They are copies, since an engine may edit them."""
    parts = {
        kind: [{"type": f"{kind}_url", f"{kind}_url": {"url": url}} for url in urls]
        for kind, urls in data_urls(planned).items()
    }
    messages = messages_with(planned, parts)
    fields = {"messages": messages, "tools": planned.tools, "chat_template_kwargs": planned.chat_template_kwargs}
    request: dict[str, Any] = copy.deepcopy({name: value for name, value in fields.items() if value})
    for call in (call for message in request["messages"] for call in message.get("tool_calls", ())):
        call["function"]["arguments"] = json.dumps(call["function"]["arguments"], ensure_ascii=False)
    return request


def data_urls(planned: PlannedInput) -> dict[str, list[str]]:
    """Return the input's files as data URLs, by kind."""
    return {kind: [data_url(path, kind) for path in paths] for kind, paths in planned.media_by_kind.items()}


def data_url(path: str, kind: str = "image") -> str:
    """Encode a file as a client would send it, so that the engine decodes it itself."""
    guessed = mimetypes.guess_type(path)[0] or ""
    media_type = guessed if guessed.startswith(f"{kind}/") else KINDS[kind].media_type
    return f"data:{media_type};base64,{base64.b64encode(Path(path).read_bytes()).decode()}"


def preload_modules(*modules: str) -> None:
    """Import modules ahead of a fork. This only saves time, so modules that this release lacks are skipped."""
    for module in modules:
        with contextlib.suppress(ImportError):
            importlib.import_module(module)


def preload_dependencies(module: str, but_not: str) -> None:
    """Preload what `module` imports, except for the package `but_not`. A child process imports it to find that out."""
    reader, writer = os.pipe()
    if (child := os.fork()) == 0:
        try:
            before = set(sys.modules)
            importlib.import_module(module)
            with os.fdopen(writer, "w") as pipe:
                pipe.write(" ".join(name for name in sys.modules if name not in before))
        finally:
            os._exit(0)
    os.close(writer)
    with os.fdopen(reader) as pipe:
        names = pipe.read().split()
    os.waitpid(child, 0)
    preload_modules(*(name for name in names if not within(name, but_not)))


@cache
def install_hooks(package: str) -> Unreadable | None:
    """Install an adapter package's `hooks`, after its `cpu` patches if this is the CPU route.

    Return the error if the hooks do not fit this release, rather than raise it: a served run works without them.
    """
    if on_cpu_route():
        importlib.import_module(f"{package}.cpu").install()
    hooks = importlib.import_module(f"{package}.hooks")
    try:
        hooks.install()
    except Unreadable as error:
        return error
    return None


def cpu_substitutes(package: str, model: Any) -> list[str] | None:
    """Return the substitutes that an adapter package's `cpu.inventory` finds in `model`, or None off the CPU route."""
    return importlib.import_module(f"{package}.cpu.inventory").substitutes(model) if on_cpu_route() else None


def has_vendor_platform(group: str) -> bool:
    """Return whether a vendor's platform plugin is installed. It is then used instead of the CPU route."""
    return any(not entry.value.startswith("difftest.") for entry in importlib.metadata.entry_points(group=group))


def describe_processor(tokenizer: Any, processor: Any) -> ProcessorSetup:
    """Return the classes of the tokenizer and the processor, and their settings for images and audio."""
    images = getattr(processor, "image_processor", None)
    settings = images.to_dict() if images is not None and hasattr(images, "to_dict") else {}
    audio = vars(getattr(processor, "feature_extractor", None) or SimpleNamespace())
    return ProcessorSetup(
        audio_settings={key: _plain(_summary(value)) for key, value in audio.items() if not key.startswith("_")},
        tokenizer=None if tokenizer is None else type(tokenizer).__name__,
        processor=None if processor is None else type(processor).__name__,
        image_settings={key: _plain(value) for key, value in settings.items() if not key.startswith("_")},
    )


def _summary(value: Any) -> Any:
    """Describe an array, such as a mel filter bank, by its shape and a sum that changes if its values move."""
    if getattr(value, "ndim", 0) == 0:
        return value
    flat = value.flatten().tolist()
    return f"an array of {[*value.shape]} with the weighted sum {sum(n * x for n, x in enumerate(flat, 1)):.5g}"


def _plain(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {str(key): _plain(item) for key, item in value.items() if item is not None}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return value if value is None or isinstance(value, str | int | float) else str(value)


def check_arguments(engine: str, given: Collection[str], known: Collection[str]) -> None:
    """Raise `CouldNotTest` for all unknown arguments, so that a typo in a case is not reported as an engine crash."""
    problems = [
        f'{engine} has no argument "{name}".'
        + "".join(f' Did you mean "{match}"?' for match in difflib.get_close_matches(name, known, n=1))
        for name in given
        if name not in known
    ]
    if problems:
        raise CouldNotTest("\n".join(problems))
