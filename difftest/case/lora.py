"""Read a case's LoRA adapters: from the ``lora`` key, the setups' `args`, or an adapter given as the model."""

import json
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path, PurePath
from typing import Any

from difftest.case import discovery, locations
from difftest.case.model import Case, Lora, Setup
from difftest.case.place import Place
from difftest.case.text_file import is_file, is_folder, shown
from difftest.case.wording import describe, quote
from difftest.folder_kinds import ADAPTER_CONFIG, base_of_adapter, holds_adapter, what_it_is
from difftest.registry import ARGUMENTS

_TINY = "tiny"
_NAMED = re.compile(r"([^=]+)=(.+)")


def read_lora(value: Any, place: Place) -> tuple[Lora, ...]:
    """Read one adapter or a list. Each is a folder, a hub id, ``NAME=FOLDER``, or a mapping with `Lora`'s keys."""
    if not isinstance(value, list):
        return _distinct([_adapter(value, place)])
    return _distinct(_adapter(item, place / index) for index, item in enumerate(value))


def with_adapters(case: Case) -> Case:
    """Return the case with all its adapters in `lora`, and a base model in `model`. A second call changes nothing."""
    place = Place(shown(case.source), case.source.parent) if case.source else Place(case.name)
    own, more, update = list[Lora](), list[Lora](), dict[str, Any]()
    if isinstance(case.model, str) and Path(case.model).is_absolute() and _is_adapter(folder := Path(case.model)):
        try:
            update["model"], revision = base_of_adapter(folder)
        except ValueError as problem:
            raise place.error(str(problem)) from None
        update["revision"] = case.revision or revision
        own.append(_adapter({"path": case.model}, place))

    def take(setup: Setup) -> Setup:
        for key in ARGUMENTS["adapters"]:
            more.extend(_adapter(item, place / "args" / key) for item in _in_arguments(setup.args.get(key)))
        args = {key: value for key, value in setup.args.items() if key not in ARGUMENTS["adapters"]}
        return setup.model_copy(update={"args": args})

    if any(key in setup.args for setup in case.engines or () for key in ARGUMENTS["adapters"]):
        case = case.map_setups(take)
    return case.model_copy(update=update | {"lora": _distinct([*own, *case.lora, *more])}) if own or more else case


def _is_adapter(folder: Path) -> bool:
    return is_file(folder / ADAPTER_CONFIG) and holds_adapter(os.listdir(folder))  # noqa: PTH208


def _in_arguments(value: Any) -> Iterator[Any]:
    """Yield the adapters of vLLM's `lora_modules` or SGLang's `lora_paths`, in the forms that `_adapter` reads."""
    if isinstance(value, str) and value.lstrip().startswith("{"):
        try:
            value = json.loads(value)
        except ValueError:
            yield value
            return
    if isinstance(value, list | tuple):
        yield from (adapter for item in value for adapter in _in_arguments(item))
    elif isinstance(value, dict) and (path := value.get("path") or value.get("lora_path")):
        yield {"name": value.get("name") or value.get("lora_name"), "path": path}
    elif isinstance(value, dict):
        yield from ({"name": name, "path": path} for name, path in value.items())
    elif value is not None:
        yield value


def _adapter(value: Any, place: Place) -> Lora:
    if isinstance(value, str):
        named = None if is_folder(place.path(value)) else _NAMED.fullmatch(value)
        name, text = (named[1].strip(), named[2].strip()) if named else (None, value)
        value = {"name": name} | ({_TINY: {}} if text == _TINY and not is_folder(place.path(text)) else {"path": text})
    if not isinstance(value, dict):
        raise place.invalid(f"expected an adapter's folder, a hub id or {{tiny: {{...}}}}, found {describe(value)}.")
    if _TINY in value and value[_TINY] is None:
        value = value | {_TINY: {}}
    source = value.get("path")
    default = PurePath(place.path(source)).name if isinstance(source, str) else _TINY
    adapter = place.parse(Lora, value | {"name": value.get("name") or default or "adapter"})
    return adapter if adapter.path is None else adapter.model_copy(update={"path": _located(adapter.path, place)})


def _located(text: str, place: Place) -> str:
    """Return an adapter's absolute folder, or its hub id."""
    path = place.path(text)
    if is_file(path):
        raise place.invalid(f"{quote(path)} is a file. Give the adapter's folder.")
    if not is_folder(path):
        if locations.is_hub_id(text):
            return text
        raise place.invalid(locations.missing("folder", path))
    if not is_file(path / ADAPTER_CONFIG):
        kind = what_it_is(path) or "peft's save_pretrained writes one."
        raise place.invalid(f"{quote(path)} has no {ADAPTER_CONFIG}, so it is not an adapter's folder. {kind}")
    return str(path)


def _distinct(adapters: Iterable[Lora]) -> tuple[Lora, ...]:
    """Drop the adapters whose path was given before, and number the names that repeat."""
    kept: list[Lora] = []
    for adapter in adapters:
        if adapter.path is None or all(adapter.path != other.path for other in kept):
            kept.append(adapter)
    names = discovery.unique_names([PurePath(adapter.name.replace("/", "_")) for adapter in kept])
    return tuple(adapter.model_copy(update={"name": name}) for adapter, name in zip(kept, names, strict=True))
