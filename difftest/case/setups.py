"""Read the ``engines`` and ``reference`` keys."""

import re
from collections.abc import Mapping
from typing import Any

from difftest.case import deployments, locations
from difftest.case.model import Setup
from difftest.case.place import Place
from difftest.case.wording import describe, quote, unknown
from difftest.registry import known_engines

REFERENCE = "reference"

_KEYS = ("engine", "args", "env", "python", "version", "packages", "patch")
_DEPLOYMENT_KEYS = ("command", "url")
_NAME = re.compile(r"\w[\w.+-]{0,63}")


def setup_name(text: str) -> str:
    """Return `text` in lower case if it names an engine, and otherwise unchanged."""
    return text.lower() if text.lower() in known_engines() else text


def read_engines(value: Any, place: Place, defined: Mapping[str, Setup]) -> tuple[Setup, ...]:
    """Read the ``engines`` key. A setup without ``engine`` extends the one of the same name in `defined`."""
    setups: dict[str, Setup] = {}
    for text, body, at in _entries(value, place):
        name = setup_name(text)
        if name in setups:
            raise at.error(f"{quote(name)} is listed twice. Give each setup a unique name.")
        if name == REFERENCE or not _NAME.fullmatch(name):
            raise at.error(f'{describe(name)} cannot name a setup. Use letters, digits and _.+-, but not "reference".')
        keys = at.mapping({} if body is None else body, (*_KEYS, *_DEPLOYMENT_KEYS))
        setups[name] = _setup(name, name, keys, at, defined)
    if not setups:
        raise place.invalid("this cannot be empty. Name an engine, or leave the key out.")
    return tuple(setups.values())


def read_reference(value: Any, place: Place, defined: Mapping[str, Setup]) -> Setup:
    """Read the ``reference`` key. A mapping without ``engine`` extends the default reference in `defined`, if any."""
    if isinstance(value, str):
        setup = _setup(REFERENCE, setup_name(value), {}, place, defined)
    else:
        fallback = REFERENCE if REFERENCE in defined else "transformers"
        setup = _setup(REFERENCE, fallback, place.mapping(value, (*_KEYS, "model")), place, defined)
    if setup.command or setup.url:
        raise place.invalid('a setup with a "command" or a "url" cannot be the reference.')
    if setup.engine != "hf" and setup.model is not None:
        raise (place / "model").error('only an "hf" reference can load another checkpoint. Remove "model".')
    return setup


def _entries(value: Any, place: Place) -> list[tuple[str, Any, Place]]:
    if isinstance(value, dict):
        return [(name, body, place / name) for name, body in value.items()]
    if isinstance(value, str):
        return [(name, None, place) for name in value.replace(",", " ").split()]
    if isinstance(value, list):
        flat = [item for item in value if isinstance(item, str) or (isinstance(item, dict) and "engine" not in item)]
        if len(flat) == len(value):
            return [entry for index, item in enumerate(value) for entry in _entries(item, place / index)]
    raise place.invalid("expected a list of names, or a mapping such as {chunked: {engine: vllm, args: {...}}}.")


def _setup(name: str, lookup: str, body: dict[str, Any], place: Place, defined: Mapping[str, Setup]) -> Setup:
    base = defined.get(lookup) if "engine" not in body else None
    if "url" in body or (base and base.url):
        body = deployments.with_url({"url": base and base.url} | body, place)
        known = "engine" in body or lookup in known_engines()
        engine = _engine(lookup, body, place, defined) if known else base.engine if base else deployments.URL_ENGINE
        base = base if base and base.url else None
    elif "command" in body:
        engine, body = deployments.with_command(lookup, body, base, place)
    else:
        engine = base.engine if base else _engine(lookup, body, place, defined)
    own = _with_absolute_paths(place.parse(Setup, body | {"name": name, "engine": engine}), place)
    if own.python and (own.version or own.packages):
        raise (place / "python").error('"python" cannot be combined with "version" or "packages". Keep one.')
    return _extend(base, own) if base else own


def _engine(name: str, body: dict[str, Any], place: Place, defined: Mapping[str, Setup]) -> str:
    word = str(body.get("engine", name))
    if word.lower() in known_engines():
        return known_engines()[word.lower()]
    if "engine" in body:
        raise (place / "engine").error(unknown("engine", word, known_engines()))
    names = [*known_engines(), *(other for other in defined if other != REFERENCE)]
    advice = ' A setup with a custom name needs the key "engine".' if body else ""
    raise place.error(unknown("engine", word, names) + advice)


def _with_absolute_paths(setup: Setup, place: Place) -> Setup:
    resolved = {
        "python": setup.python and locations.interpreter(str(setup.python), place / "python"),
        "packages": tuple(locations.package(text, place / "packages" / i) for i, text in enumerate(setup.packages)),
        "patch": setup.patch and locations.patch(setup.patch, place / "patch"),
        "model": setup.model and locations.checkpoint(setup.model, place / "model"),
    }
    return setup.model_copy(update={key: value for key, value in resolved.items() if value})


def _extend(base: Setup, own: Setup) -> Setup:
    """Return `base` with the keys that `own` sets. `args` and `env` are merged."""
    update = {key: getattr(own, key) for key in own.model_fields_set}
    update |= {"args": base.args | own.args, "env": base.env | own.env}
    if own.python:
        update |= {"version": None, "packages": ()}
    elif own.version or own.packages:
        update["python"] = None
    return base.model_copy(update=update)
