"""Read a case's ``reload``: the checkpoint that a running engine is updated to."""

from typing import Any

from difftest.case import locations
from difftest.case.model import Seeded
from difftest.case.place import Place
from difftest.case.text_file import is_folder
from difftest.case.wording import describe, quote
from difftest.folder_kinds import ADAPTER_CONFIG


def read_reload(value: Any, place: Place) -> str | Seeded | None:
    """Read a folder, a hub id, a mapping with the keys of `Seeded`, or false to undo a default."""
    if value is False:
        return None
    if isinstance(value, dict):
        return place.parse(Seeded, value)
    if not isinstance(value, str):
        raise place.invalid(f"expected a checkpoint's folder, a hub id or {{seed: 1}}, found {describe(value)}.")
    if is_folder(path := place.path(value)) and (path / ADAPTER_CONFIG).exists():
        raise place.invalid(f'{quote(path)} holds an adapter. Merge it into its base model, or give it as "lora".')
    return locations.checkpoint(value, place)
