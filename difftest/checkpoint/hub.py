"""Checkpoints on the Hugging Face hub."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import huggingface_hub
from huggingface_hub import errors
from huggingface_hub.utils import (
    are_progress_bars_disabled,
    disable_progress_bars,
    enable_progress_bars,
    validate_repo_id,
)

from difftest.checkpoint.folder import CONFIG
from difftest.checkpoint.safetensors_file import DamagedFile, TensorHeader, read_header
from difftest.errors import BadUsage, CouldNotTest, DifftestError, stop_if_exhausted
from difftest.findings import Code

_SMALL_FILE = 100_000


class Unreachable(CouldNotTest):
    """The hub gave no usable answer, so the caller may fall back to a cached copy."""


@dataclass(frozen=True)
class Repository:
    name: str
    revision: str | None
    sizes: dict[str, int | None]

    @property
    def files(self) -> list[str]:
        return list(self.sizes)

    def header(self, file: str) -> dict[str, TensorHeader]:
        """Read a shard's header with a range request, so that the cost does not depend on the file's size."""
        size = self.sizes[file]
        if size is not None and size < _SMALL_FILE:  # such as a Git LFS pointer that was committed as text
            return read_header(self.download([file]) / file, file)
        with _hub_errors(self.name, self.revision):
            try:
                found = huggingface_hub.parse_safetensors_file_metadata(self.name, file, revision=self.revision).tensors
            except errors.SafetensorsParsingError:
                found = None
        if found is None:
            raise DamagedFile(Code.DAMAGED_FILE, "has no readable safetensors header")
        tensors = {name: TensorHeader(tuple(entry.shape), entry.dtype, file) for name, entry in found.items()}
        data = max((entry.data_offsets[1] for entry in found.values()), default=0)
        if size is not None and size <= data:
            raise DamagedFile(Code.TRUNCATED_FILE, f"is cut short: it has {size:,} of over {data:,} bytes", tensors)
        return tensors

    def download(self, files: list[str]) -> Path:
        """Download ``files`` and return the snapshot folder. Show progress bars only for uncached weights."""
        quiet = not any(file.endswith((".safetensors", ".bin")) and not self._has(file) for file in files)
        with _hub_errors(self.name, self.revision), _bars_hidden(quiet):
            return Path(huggingface_hub.snapshot_download(self.name, revision=self.revision, allow_patterns=files))

    def _has(self, file: str) -> bool:
        return isinstance(huggingface_hub.try_to_load_from_cache(self.name, file, revision=self.revision), str)


def repository(model: str, revision: str | None) -> Repository:
    try:
        validate_repo_id(model)
    except ValueError as error:
        raise BadUsage(f'"{model}" is neither a checkpoint folder nor a hub id such as "owner/name".') from error
    if huggingface_hub.constants.HF_HUB_OFFLINE:
        raise Unreachable(f'"{model}" is not a folder, is not fully in the hub cache, and HF_HUB_OFFLINE is set.')
    with _hub_errors(model, revision):
        info = huggingface_hub.model_info(model, revision=revision, timeout=30, files_metadata=True)
    return Repository(model, revision, {file.rfilename: file.size for file in info.siblings or []})


def cached(model: str, revision: str | None, file: str = CONFIG) -> Path | None:
    """Return the model's snapshot folder in the hub cache, which may be incomplete, or None."""
    config = huggingface_hub.try_to_load_from_cache(model, file, revision=revision)
    return Path(config).parent if isinstance(config, str) else None


@contextmanager
def _bars_hidden(hide: bool) -> Iterator[None]:
    hide = hide and not are_progress_bars_disabled()
    if hide:
        disable_progress_bars()
    try:
        yield
    finally:
        if hide:
            enable_progress_bars()


@contextmanager
def _hub_errors(model: str, revision: str | None) -> Iterator[None]:
    """Turn huggingface_hub's exceptions into messages for the user."""
    try:
        yield
    except DifftestError:
        raise
    except errors.GatedRepoError as error:
        raise Unreachable(f"{model} is gated. Ask for access on its hub page, then run `hf auth login`.") from error
    except errors.RevisionNotFoundError as error:
        raise BadUsage(f'{model} has no revision "{revision}" on the hub.') from error
    except errors.RepositoryNotFoundError as error:
        raise BadUsage(
            f'"{model}" is neither a folder nor a model on the hub. If it is private, run `hf auth login`.'
        ) from error
    except Exception as error:  # the HTTP library, and so its exceptions, differ between huggingface_hub releases
        stop_if_exhausted(error)
        cause = str(error).strip().partition("\n")[0] or type(error).__name__
        raise Unreachable(f'"{model}" is not a folder, and could not be fetched from the hub: {cause}') from error
