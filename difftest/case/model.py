"""The case as the runner receives it: defaults and flags applied, and every path absolute."""

import re
from abc import abstractmethod
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, Self
from urllib.parse import unquote, urlsplit

from pydantic import BaseModel, ConfigDict, Field, model_validator

from difftest.case import chat, rollout, values
from difftest.case.command.model import Command
from difftest.case.parallel import resolve
from difftest.case.sampling import Sampling
from difftest.case.values import Natural, OneOrMany, Positive, Text
from difftest.registry import ARGUMENTS, DEFAULT_ENGINES
from difftest.trace.media import KINDS
from difftest.trace.parallel import Parallel
from difftest.trace.paths import OPTIONAL
from difftest.trace.speculation import Method

_FILE_URL = re.compile(r"file:///[^\s\[;]+")

FileMap = Callable[[Path], Path]


class Frozen(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")


class WithFiles(Frozen):
    """A part of a case that names local files. Any new key with a path must be handled in `map_files`."""

    @abstractmethod
    def map_files(self, to: FileMap) -> Self:
        """Return a copy in which each local file or folder is replaced with `to(path)`."""

    @property
    def files(self) -> list[Path]:
        found: dict[Path, Path] = {}
        self.map_files(lambda path: found.setdefault(path, path))
        return list(found)


def _map_model(model: Any, to: FileMap) -> Any:
    return str(to(Path(model))) if isinstance(model, str) and Path(model).is_absolute() else model


class Setup(WithFiles):
    """One engine in one configuration."""

    name: str
    engine: str
    args: dict[str, Any] = Field(default_factory=dict)
    env: values.Environment = Field(default_factory=dict, repr=False)
    python: Path | None = None
    """The engine's interpreter. Symbolic links are not resolved, because a virtual environment's python is one."""
    version: values.Release | None = None
    packages: Annotated[tuple[Text, ...], OneOrMany] = ()
    patch: Text | None = None
    """The function to call on the engine's model, as ``/absolute/file.py:function``."""
    model: Text | None = None
    """For the reference only: the original model that a quantised checkpoint is compared with."""
    command: Command | None = None
    url: Text | None = None
    """The OpenAI API of a server that already runs."""

    @property
    def patch_file(self) -> Path | None:
        return Path(self.patch.rpartition(":")[0]) if self.patch else None

    def argument(self, meaning: str) -> int | None:
        """Return the positive number that `args` or `command` give for one of `registry.ARGUMENTS`."""
        given = map(((self.command.options() if self.command else {}) | self.args).get, ARGUMENTS[meaning])
        return next((value for value in given if type(value) is int and value > 0), None)

    def map_files(self, to: FileMap) -> Self:
        """Map the patch, packages, model and command. `python` and the paths in `args` and `env` are left as is."""
        patch = self.patch_file and f"{to(self.patch_file)}:{str(self.patch).rpartition(':')[2]}"
        packages = tuple(_FILE_URL.sub(lambda url: to(_path_of(url[0])).as_uri(), text) for text in self.packages)
        moved = {"patch": patch, "packages": packages, "model": _map_model(self.model, to)}
        return self.model_copy(update=moved | {"command": self.command and self.command.map_files(to)})


def _path_of(url: str) -> Path:
    return Path(unquote(urlsplit(url).path))


class Input(WithFiles):
    """One input: a prompt, a chat, token ids or a pair of texts, with optional media."""

    name: Text
    prompt: Text | None = None
    messages: chat.Messages | None = None
    pair: tuple[Text, Text] | None = None
    tools: chat.Tools = ()
    chat_template_kwargs: chat.TemplateVariables = Field(default_factory=dict)
    token_ids: values.TokenIds | None = None
    completion_ids: values.TokenIds | None = None
    logprobs: rollout.Logprobs | None = None
    """The sampler's log-probability for each of `completion_ids`. They make the input a rollout."""
    trainer_logprobs: rollout.Logprobs | None = None
    loss_mask: rollout.Mask | None = None
    images: values.MediaFiles = ()
    """Each image's file, or its data URL. `audio` and `videos` are the same."""
    audio: values.MediaFiles = ()
    videos: values.MediaFiles = ()
    sampling: Sampling | None = None

    @model_validator(mode="after")
    def _has_one_source(self) -> Self:
        sources = 4 - [self.prompt, self.messages, self.token_ids, self.pair].count(None)
        if sources > 1 or not (sources or self.audio):  # a clip needs no text beside it
            raise ValueError('an input needs exactly one of "prompt", "messages" and "token_ids", or a "pair".')
        if self.messages is None and (self.tools or self.chat_template_kwargs):
            raise ValueError('"tools" and "chat_template_kwargs" go to the chat template, so they need "messages".')
        if self.sampling is not None and any(self.media.values()):
            raise ValueError('"sampling" is for inputs without images, audio or videos. Give it to a text input.')
        if self.logprobs is not None and any(self.media.values()):
            raise ValueError('"logprobs" are for inputs without images, audio or videos.')
        rollout.check(self.completion_ids, {key: getattr(self, key) for key in rollout.KEYS})
        return self

    @property
    def media(self) -> dict[str, tuple[Path | str, ...]]:
        """The files and data URLs of each kind of media, by its key."""
        return {kind.key: getattr(self, kind.key) for kind in KINDS.values()}

    def map_files(self, to: FileMap) -> Self:
        moved = {key: tuple(to(f) if isinstance(f, Path) else f for f in files) for key, files in self.media.items()}
        return self.model_copy(update=moved)


class Tiny(Frozen):
    """A seeded small checkpoint of one model type."""

    tiny: Text
    config: dict[str, Any] = Field(default_factory=dict)


class Seeded(Frozen):
    """A second checkpoint to build for `reload`: the case's model, or a tiny one, with seeded changes."""

    seed: Natural = 1
    tiny: Text | None = None
    config: dict[str, Any] = Field(default_factory=dict)

    @model_validator(mode="after")
    def _configures_a_tiny_model(self) -> Self:
        if self.config and self.tiny is None:
            raise ValueError('"config" is for a model that is built, so it needs "tiny".')
        return self


class Lora(WithFiles):
    """A LoRA adapter: an existing one, or a seeded one to build for the case's model."""

    name: Text
    path: Text | None = None
    """An absolute folder or a hub id."""
    tiny: dict[str, Any] | None = None
    """Keys of peft's `LoraConfig`, and ``seed``."""

    @model_validator(mode="after")
    def _has_one_source(self) -> Self:
        if (self.path is None) == (self.tiny is None):
            raise ValueError('an adapter needs exactly one of "path" and "tiny", as in {tiny: {r: 8}}.')
        if type((self.tiny or {}).get("seed", 0)) is not int:
            raise ValueError('the "seed" of a tiny adapter must be a whole number.')
        return self

    def map_files(self, to: FileMap) -> Self:
        return self.model_copy(update={"path": _map_model(self.path, to)})


class Speculative(WithFiles):
    """The speculative decoding that every engine of a case runs with."""

    method: Method
    tokens: Positive = 3
    model: Text | None = None
    """The drafter: an absolute folder or a hub id."""

    def map_files(self, to: FileMap) -> Self:
        return self.model_copy(update={"model": _map_model(self.model, to)})


class Expectation(Frozen):
    """A known divergence."""

    engine: Text
    """The name of a setup or of an engine."""
    versions: values.Releases | None = None
    stage: values.StageName | None = None
    location: Text | None = None
    """A glob over transformers' module and tensor names."""
    code: values.FindingCode | None = None
    message: Text | None = None
    """Text that the finding's message must contain. ``*`` and ``?`` are wildcards."""
    reason: str = ""

    @model_validator(mode="after")
    def _names_a_cause(self) -> Self:
        if not (self.stage or self.location or self.code or self.message):
            raise ValueError(
                'a known divergence needs a "stage", "location", "code" or "message", or it would match any fault.'
            )
        return self


class Tolerance(Frozen):
    """End-to-end limits for an intended difference: the largest KL divergence and the smallest top-1 agreement."""

    kl: values.Amount | None = None
    top1: values.Share | None = None

    @model_validator(mode="after")
    def _sets_a_limit(self) -> Self:
        if self.kl is None and self.top1 is None:
            raise ValueError('give "kl", "top1" or both.')
        return self


class Requires(Frozen):
    gpus: Natural = 0


class Options(Frozen):
    """The keys whose meaning does not depend on which file they are in."""

    revision: Text | None = None
    task: values.Task | None = None
    """None means the task that the checkpoint's files imply."""
    layers: Positive | None = None
    tensor_parallel: Positive = 1
    pipeline_parallel: Positive = 1
    expert_parallel: Positive = 1
    data_parallel: Positive = 1
    modalities: values.Modalities | None = None
    """The modalities to test. None means all that the model supports."""
    decode_steps: Natural = 8
    effort: values.Effort = "standard"
    paths: values.Paths = OPTIONAL
    tolerance: Tolerance | None = None
    requires: Requires = Requires()
    timeout: values.Limit = 900
    """The seconds for which an engine may make no progress."""
    disk_budget: values.Limit = 20
    """GB, for one engine's capture and its replay."""
    tags: values.Tags = ()
    trust_remote_code: bool = False


class Case(Options, WithFiles):
    """A checkpoint, and the engines, reference and inputs to compare it with."""

    name: str
    """A name that is unique within a run, and safe in a file name."""
    source: Path | None = None
    model: str | Tiny
    """An absolute folder, a hub id, or a checkpoint to build."""
    lora: tuple[Lora, ...] = ()
    dtypes: values.Dtypes = (None,)
    """The dtypes, one run each. None means the checkpoint's dtype."""
    engines: tuple[Setup, ...] | None = None
    """The setups to test. None means whichever of vLLM and SGLang are available."""
    reference: Setup = Setup(name="reference", engine="hf")
    inputs: tuple[Input, ...] | None = None
    """The inputs. None means that they are built from the checkpoint's config."""
    input_notes: tuple[str, ...] = ()
    """For each file that inputs came from, how it was read."""
    expect: tuple[Expectation, ...] = ()
    speculative: Speculative | None = None
    reload: str | Seeded | None = None
    """The checkpoint that each engine is updated to while it runs: an absolute folder, a hub id, or one to build."""

    @property
    def reload_name(self) -> str | None:
        """The name of that checkpoint, which is the same on every machine."""
        if isinstance(self.reload, Seeded):
            return f"seed {self.reload.seed}"
        return self.reload and (Path(self.reload).name if Path(self.reload).is_absolute() else self.reload)

    @property
    def model_name(self) -> str:
        return f"tiny {self.model.tiny}" if isinstance(self.model, Tiny) else self.model

    @property
    def parallel(self) -> Parallel:
        """The parallel sizes set by the case's keys, ignoring the setups' `args`."""
        return Parallel(self.tensor_parallel, self.pipeline_parallel, self.data_parallel, self.expert_parallel)

    def parallel_of(self, setup: Setup) -> Parallel:
        """Return the parallel sizes that `setup` starts with: those in its `args`, and the case's keys for the rest."""
        return resolve(self.parallel, setup.engine, setup.args, setup.argument)

    @property
    def captured_copies(self) -> int:
        """The most ranks that record the same layer, in any setup. The disk estimate grows with it."""
        return max(sizes.tensor * sizes.data for sizes in map(self.parallel_of, self.candidates))

    def gpus_needed(self, setup: Setup) -> int:
        """Return how many GPUs `setup` needs on a GPU machine, counting the parallel sizes in its `args`."""
        return max(self.requires.gpus, self.parallel_of(setup).ranks)

    def map_setups(self, change: Callable[[Setup], Setup]) -> Self:
        engines = self.engines and tuple(map(change, self.engines))
        return self.model_copy(update={"engines": engines, "reference": change(self.reference)})

    def map_files(self, to: FileMap) -> Self:
        inputs = self.inputs and tuple(given.map_files(to) for given in self.inputs)
        moved = self.map_setups(lambda setup: setup.map_files(to))
        moved = moved.model_copy(update={"speculative": self.speculative and self.speculative.map_files(to)})
        moved = moved.model_copy(update={"lora": tuple(adapter.map_files(to) for adapter in self.lora)})
        models = {"model": _map_model(self.model, to), "reload": _map_model(self.reload, to)}
        return moved.model_copy(update=models | {"inputs": inputs})

    def run_id(self, dtype: str | None) -> str:
        return f"{self.name}-{dtype}" if dtype else self.name

    @property
    def candidates(self) -> tuple[Setup, ...]:
        """The setups that may run: those that the case names, or else every default engine, available or not."""
        return self.engines or tuple(Setup(name=name, engine=name) for name in DEFAULT_ENGINES)
