"""Checkpoints on the Hugging Face hub."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import huggingface_hub
from huggingface_hub import errors
from huggingface_hub.utils import validate_repo_id

from difftest.checkpoint.folder import CONFIG
from difftest.errors import BadUsage, CouldNotTest, DifftestError


class Unreachable(CouldNotTest):
    """The hub gave no usable answer, so a cached copy may stand in."""


@dataclass(frozen=True)
class Repository:
    name: str
    revision: str | None
    files: list[str]

    def download(self, files: list[str]) -> Path:
        with _explained(self.name, self.revision):
            return Path(huggingface_hub.snapshot_download(self.name, revision=self.revision, allow_patterns=files))


def repository(model: str, revision: str | None) -> Repository:
    try:
        validate_repo_id(model)
    except ValueError as error:
        raise BadUsage(f'"{model}" is neither a checkpoint folder nor a hub id such as "owner/name".') from error
    if huggingface_hub.constants.HF_HUB_OFFLINE:
        raise Unreachable(f'"{model}" is not a folder, is not fully in the hub cache, and HF_HUB_OFFLINE is set.')
    with _explained(model, revision):
        info = huggingface_hub.model_info(model, revision=revision, timeout=30)
    return Repository(model, revision, [file.rfilename for file in info.siblings or []])


def cached(model: str, revision: str | None) -> Path | None:
    config = huggingface_hub.try_to_load_from_cache(model, CONFIG, revision=revision)
    return Path(config).parent if isinstance(config, str) else None


@contextmanager
def _explained(model: str, revision: str | None) -> Iterator[None]:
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
        cause = str(error).strip().partition("\n")[0] or type(error).__name__
        raise Unreachable(f'"{model}" is not a folder, and could not be fetched from the hub: {cause}') from error
