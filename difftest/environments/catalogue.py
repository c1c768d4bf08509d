"""The default version and the pinned requirements of each engine's environment."""

import re
from importlib import metadata, resources

from packaging.version import Version

from difftest.registry import ENGINES, spec

IMAGES = {"vllm": "vllm/vllm-openai", "sglang": "lmsysorg/sglang"}
"""The makers' Docker images."""
NEEDS_PRERELEASES = ("sglang",)
"""The engines whose makers install them with pre-releases allowed, for the sake of their GPU kernels."""
ADD_ONS = {
    "vllm": ("soundfile==0.13.1",),
    "sglang": ("decord2==3.0.0",),  # its other video decoder, torchcodec, needs the system's FFmpeg
    "hf": ("av==18.1.1", "soundfile==0.13.1", "cffi==2.1.1", "pycparser==3.12", "soxr==1.2.0"),
}
"""The media decoders that an engine leaves optional, with any dependency that its environment may lack."""


def variable(engine: str) -> str:
    """Return the name of the environment variable that selects the engine's interpreter."""
    return f"DIFFTEST_{re.sub(r'[^A-Z0-9]', '_', engine.upper())}_PYTHON"


def default_version(engine: str) -> str | None:
    return _running_version("transformers") if engine == "hf" else spec(engine).default_version


def pins(engine: str, *, gpu: bool) -> tuple[str, ...]:
    """Return the versions that are known to work, as requirement lines."""
    if engine == "hf":
        # Pinning the running interpreter's torch lets uv link files that it has already cached.
        running = {name: _running_version(name) for name in ("torch", "torchvision")}
        return tuple(f"{name}=={version}" for name, version in running.items() if version)
    if engine not in ENGINES:
        return ()
    names = [f"{engine}.txt", f"{engine}-gpu.txt"] if gpu else [f"{engine}.txt"]
    lines = (line for name in names for line in (resources.files(__package__) / "pins" / name).read_text().splitlines())
    return tuple(line for line in lines if line and not line.startswith("#"))


def _running_version(distribution: str) -> str | None:
    try:
        return Version(metadata.version(distribution)).public
    except metadata.PackageNotFoundError:
        return None
