"""The user's cache folder, and the locks that concurrent runs share in it."""

import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import filelock
import platformdirs

from difftest.errors import CouldNotTest


def cache_dir() -> Path:
    """Return difftest's cache folder, which may not exist yet."""
    chosen = os.environ.get("DIFFTEST_CACHE_DIR")
    return Path(chosen).expanduser().absolute() if chosen else platformdirs.user_cache_path("difftest")


def file_name(text: str) -> str:
    return re.sub(r"[^A-Za-z0-9.+_-]", "_", text)


def unwritable(error: OSError) -> CouldNotTest:
    return CouldNotTest(f"Cannot write to {cache_dir()}: {error}. Set DIFFTEST_CACHE_DIR to a writable folder.")


@contextmanager
def locked(name: str, waiting: str, progress: Callable[[str], None]) -> Iterator[None]:
    """Hold a lock across processes, reporting `waiting` if it is taken. The OS releases it if the holder dies."""
    path = cache_dir() / "locks" / f"{file_name(name)}.lock"
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        lock = filelock.FileLock(path, thread_local=False)
        try:
            lock.acquire(blocking=False)
        except filelock.Timeout:
            progress(waiting)
            lock.acquire()
    except OSError as error:
        raise unwritable(error) from error
    try:
        yield
    finally:
        lock.release()
