"""Wrap an engine's functions, and guard uses of its private APIs."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from difftest.errors import DifftestError, Unreadable

_ABSENT = object()


def wrap(owner: Any, name: str, around: Callable[..., Any]) -> Callable[[], None]:
    """Turn calls to `owner.name(...)` into `around(original, ...)`, and return a function that undoes this."""
    original, before = getattr(owner, name), vars(owner).get(name, _ABSENT)

    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return around(original, *args, **kwargs)

    static = inspect.isclass(owner) and isinstance(inspect.getattr_static(owner, name), staticmethod)
    if isinstance(held := vars(owner), dict):  # an instance's own `__setattr__` may forward to another object
        held[name] = wrapper
        return lambda: held.__delitem__(name) if before is _ABSENT else held.__setitem__(name, before)
    setattr(owner, name, staticmethod(wrapper) if static else wrapper)
    return lambda: delattr(owner, name) if before is _ABSENT else setattr(owner, name, before)


@contextmanager
def wrapped(owner: Any, name: str, around: Callable[..., Any]) -> Iterator[None]:
    undo = wrap(owner, name, around)
    try:
        yield
    finally:
        undo()


@contextmanager
def private_api(what: str, engine: str) -> Iterator[None]:
    """Raise `Unreadable` if the block fails because a private API has changed, so that the engine is not blamed."""
    from importlib.metadata import version

    try:
        yield
    except DifftestError:
        raise
    except (AttributeError, ImportError, LookupError, TypeError, ValueError, NotImplementedError) as error:
        reason = f"difftest cannot read {what} of {engine} {version(engine)} ({type(error).__name__}: {error})."
        raise Unreadable(reason) from error
