"""A case as the runner takes it: defaults and flags applied, and every path absolute."""

import re
from abc import abstractmethod
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, Self
from urllib.parse import unquote, urlsplit

from pydantic import BaseModel, ConfigDict, Field, model_validator

from difftest.case import values
from difftest.case.values import Natural, OneOrMany, Positive, Text
from difftest.registry import ARGUMENTS, DEFAULT_ENGINES
from difftest.trace.parallel import Parallel
from difftest.trace.paths import OPTIONAL

_FILE_URL = re.compile(r"file:///[^\s\[;]+")

FileMap = Callable[[Path], Path]


class Frozen(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")


class WithFiles(Frozen):
    """A part of a case that names local files. A new key that holds a path belongs in `map_files`."""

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
    """One engine, set up one way."""

    name: str
    engine: str
    args: dict[str, Any] = Field(default_factory=dict)
    env: values.Environment = Field(default_factory=dict, repr=False)
    python: Path | None = None
    """Symbolic links are kept, since a virtual environment's interpreter is one."""
    version: values.Release | None = None
    packages: Annotated[tuple[Text, ...], OneOrMany] = ()
    patch: Text | None = None
    """``/absolute/file.py:function``"""
    model: Text | None = None
    """For the reference only: the original that a quantised upload is held against."""

    @property
    def patch_file(self) -> Path | None:
        return Path(self.patch.rpartition(":")[0]) if self.patch else None

    def argument(self, meaning: str) -> int | None:
        """Return the positive number that `args` give for one of `registry.ARGUMENTS`."""
        given = map(self.args.get, ARGUMENTS[meaning])
        return next((value for value in given if type(value) is int and value > 0), None)

    def map_files(self, to: FileMap) -> Self:
        """An interpreter cannot be moved, so `python` stays as it is. So do paths in `args` and `env`."""
        patch = self.patch_file and f"{to(self.patch_file)}:{str(self.patch).rpartition(':')[2]}"
        packages = tuple(_FILE_URL.sub(lambda url: to(_path_of(url[0])).as_uri(), text) for text in self.packages)
        return self.model_copy(update={"patch": patch, "packages": packages, "model": _map_model(self.model, to)})


def _path_of(url: str) -> Path:
    return Path(unquote(urlsplit(url).path))


class Input(WithFiles):
    name: Text
    prompt: Text | None = None
    messages: values.Messages | None = None
    token_ids: values.TokenIds | None = None
    completion_ids: values.TokenIds | None = None
    images: Annotated[tuple[Path, ...], OneOrMany] = ()

    @model_validator(mode="after")
    def _has_one_source(self) -> Self:
        if [self.prompt, self.messages, self.token_ids].count(None) != 2:
            raise ValueError('an input needs exactly one of "prompt", "messages" and "token_ids".')
        return self

    def map_files(self, to: FileMap) -> Self:
        return self.model_copy(update={"images": tuple(map(to, self.images))})


class Tiny(Frozen):
    """A seeded small checkpoint of one model type."""

    tiny: Text
    config: dict[str, Any] = Field(default_factory=dict)


class Expectation(Frozen):
    """A known divergence."""

    engine: Text
    """A set-up's name, or an engine's."""
    versions: values.Releases | None = None
    stage: values.StageName | None = None
    location: Text | None = None
    """A glob over transformers' names."""
    reason: str = ""

    @model_validator(mode="after")
    def _names_a_cause(self) -> Self:
        if self.stage is None and self.location is None:
            raise ValueError('a known divergence needs a "stage", a "location" or both, or it would excuse any fault.')
        return self


class Tolerance(Frozen):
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
    """The keys whose meaning does not depend on the file that holds them."""

    revision: Text | None = None
    layers: Positive | None = None
    tensor_parallel: Positive = 1
    modalities: values.Modalities | None = None
    """None: all that the model has."""
    decode_steps: Natural = 8
    paths: values.Paths = OPTIONAL
    tolerance: Tolerance | None = None
    requires: Requires = Requires()
    timeout: values.Limit = 900
    """Seconds, per engine."""
    disk_budget: values.Limit = 20
    """GB, for one engine's capture and its replay."""
    tags: values.Tags = ()
    trust_remote_code: bool = False


class Case(Options, WithFiles):
    name: str
    """Unique within a run, and safe in a file name."""
    source: Path | None = None
    model: str | Tiny
    """An absolute folder, a hub id, or a checkpoint to build."""
    dtypes: values.Dtypes = (None,)
    """None: the checkpoint's."""
    engines: tuple[Setup, ...] | None = None
    """None: whichever of vLLM and SGLang are available."""
    reference: Setup = Setup(name="reference", engine="hf")
    inputs: tuple[Input, ...] | None = None
    """None: built from the checkpoint's config."""
    expect: tuple[Expectation, ...] = ()

    @property
    def model_name(self) -> str:
        return f"tiny {self.model.tiny}" if isinstance(self.model, Tiny) else self.model

    @property
    def parallel(self) -> Parallel:
        """The sizes that the case's own keys ask for."""
        return Parallel(tensor=self.tensor_parallel)

    def gpus_needed(self, setup: Setup) -> int:
        """Count the GPUs that `setup` takes on a machine that has some. Parallel sizes in its `args` count too."""
        sizes = {kind: setup.argument(kind) or size for kind, size in vars(self.parallel).items()}
        return max(self.requires.gpus, self.parallel.ranks, Parallel(**sizes).ranks)

    def map_setups(self, change: Callable[[Setup], Setup]) -> Self:
        engines = self.engines and tuple(map(change, self.engines))
        return self.model_copy(update={"engines": engines, "reference": change(self.reference)})

    def map_files(self, to: FileMap) -> Self:
        inputs = self.inputs and tuple(given.map_files(to) for given in self.inputs)
        moved = self.map_setups(lambda setup: setup.map_files(to))
        return moved.model_copy(update={"model": _map_model(self.model, to), "inputs": inputs})

    def run_id(self, dtype: str | None) -> str:
        return f"{self.name}-{dtype}" if dtype else self.name

    @property
    def candidates(self) -> tuple[Setup, ...]:
        """The set-ups that may run: those named, or else every default engine, available or not."""
        return self.engines or tuple(Setup(name=name, engine=name) for name in DEFAULT_ENGINES)
