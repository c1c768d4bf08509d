"""The recipe that defines a managed environment and determines its name."""

import hashlib
import json
import platform
import sys
from collections.abc import Sequence
from dataclasses import asdict, dataclass

from packaging.version import InvalidVersion, Version

from difftest import registry
from difftest.environments import catalogue
from difftest.environments.cache import file_name
from difftest.environments.packages import Package, read_package
from difftest.errors import CouldNotTest

# The engines publish no wheels for later Python versions.
NEWEST_PYTHON = (3, 14)


@dataclass(frozen=True)
class Recipe:
    """The inputs of an install. The field names and values are hashed into `name`: a change orphans installs."""

    engine: str
    version: str | None  # if None, `packages` decides, or else `default_version`
    default_version: str | None
    packages: tuple[Package, ...]
    companions: tuple[str, ...]
    gpu: bool
    left_out: tuple[str, ...]
    pins: tuple[str, ...]
    python: tuple[int, int]
    platform: str

    @property
    def name(self) -> str:
        key = hashlib.sha256(json.dumps(asdict(self), sort_keys=True).encode()).hexdigest()[:12]
        return f"{file_name(self.engine)}-{file_name(self.version or 'packages')}-{key}"

    @property
    def distribution(self) -> str:
        return registry.spec(self.engine).distribution

    @property
    def is_default(self) -> bool:
        """Whether this is the default version with no extra packages, which the pins were made for."""
        return not self.packages and self.version == registry.spec(self.engine).default_version

    @property
    def gigabytes(self) -> int | None:
        sizes = registry.spec(self.engine).gigabytes
        return sizes and sizes[self.gpu]

    def __str__(self) -> str:
        engine = f"{self.distribution} {self.version}" if self.version else self.distribution
        return f"{engine} with {', '.join(map(str, self.packages))}" if self.packages else engine


def recipe_for(engine: str, version: str | None, packages: Sequence[str], *, gpu: bool) -> Recipe:
    entry = registry.spec(engine)
    default = catalogue.default_version(engine)
    if not packages:
        version = version or default
        if not version:
            raise CouldNotTest(
                f"{entry.distribution} is not installed here, and difftest has no default version of it. Give the "
                f'setup a "python", "version" or "packages", or set {catalogue.variable(engine)}.'
            )
    return Recipe(
        engine=engine,
        version=version and _normal_version(engine, version),
        default_version=None if version else default,
        packages=tuple(read_package(text) for text in packages),
        companions=entry.companions,
        gpu=gpu,
        left_out=() if gpu else entry.gpu_only,
        pins=catalogue.pins(engine, gpu=gpu),
        python=min(sys.version_info[:2], NEWEST_PYTHON) if entry.default_version else sys.version_info[:2],
        platform=f"{sys.platform}-{platform.machine()}",
    )


def _normal_version(engine: str, version: str) -> str:
    try:
        return str(Version(version))
    except InvalidVersion as error:
        raise CouldNotTest(f'{engine}: {version!r} is not a version. Name one release, such as "1.2.0".') from error
