"""Send a file or a checkpoint folder to a node in pieces, so that neither side holds all of it in memory."""

import contextlib
import hashlib
import os
import shutil
import tempfile
import time
import uuid
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from difftest.checkpoint.folder import listing
from difftest.errors import CouldNotTest

PIECE_BYTES = 32 * 2**20
MAX_GIB = 64
"""The size limit of a bundle. Its pieces are kept in Ray's object store, which spills to the driver's disk."""
KEPT_SECONDS = 24 * 3600


@dataclass(frozen=True)
class Bundle:
    origin: Path
    digest: str
    pieces: dict[str, list[Any]]
    """The references to each file's pieces, keyed by the file's path relative to the origin's parent."""


def pack(origin: Path, put: Callable[[bytes], Any]) -> Bundle:
    """Split a file or folder into pieces, and store each with `put`."""
    digest, pieces = hashlib.sha256(), dict[str, list[Any]]()
    try:
        files = [origin / name for name in listing(origin)] if origin.is_dir() else [origin]
        size = sum(file.stat().st_size for file in files) / 2**30
        if size > MAX_GIB:
            raise CouldNotTest(f"{origin} holds {size:.0f} GiB, and --ray sends up to {MAX_GIB}. Give a hub id.")
        for file in files:
            name = str(file.relative_to(origin.parent))
            pieces[name], file_digest = [], hashlib.sha256()
            with file.open("rb") as source:
                while piece := source.read(PIECE_BYTES):
                    file_digest.update(piece)
                    pieces[name].append(put(piece))
            digest.update(os.fsencode(name) + b"\0" + file_digest.digest())
    except OSError as error:
        raise CouldNotTest(f"{error.filename or origin}: cannot be read: {error.strerror}.") from None
    if not pieces:
        raise CouldNotTest(f"{origin} holds no files. Give a checkpoint's folder.")
    return Bundle(origin, digest.hexdigest()[:32], pieces)


def unpack(bundle: Bundle, store: Path, get: Callable[[Any], bytes]) -> Path:
    """Write the bundle under `store` and return its path.

    The path depends only on the digest, so a checkpoint is fetched once and a wheel is installed once.
    """
    folder = store / bundle.digest
    try:
        if not folder.is_dir():
            store.mkdir(parents=True, exist_ok=True)
            _fetch(bundle, folder, get)
        os.utime(folder)
    except OSError as error:
        raise CouldNotTest(f"The Ray node cannot keep {bundle.origin} in {store}: {error.strerror}.") from None
    return folder / bundle.origin.name


def sweep(store: Path) -> None:
    """Delete the bundles that have not been used for `KEPT_SECONDS`."""
    for folder in list(store.glob("*")):
        with contextlib.suppress(OSError):
            if time.time() - folder.stat().st_mtime > KEPT_SECONDS:
                # Renamed first, so that a partly deleted bundle is never mistaken for a complete one.
                shutil.rmtree(folder.rename(store / f"old-{uuid.uuid4().hex}"))


def _fetch(bundle: Bundle, folder: Path, get: Callable[[Any], bytes]) -> None:
    with tempfile.TemporaryDirectory(prefix="partial-", dir=folder.parent) as scratch:
        partial = Path(scratch, "bundle")
        for name, pieces in bundle.pieces.items():
            (partial / name).parent.mkdir(parents=True, exist_ok=True)
            with (partial / name).open("wb") as file:
                file.writelines(map(get, pieces))
        try:
            partial.rename(folder)
        except OSError:
            if not folder.is_dir():  # if it exists, another task on this node fetched it first
                raise
