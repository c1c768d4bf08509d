"""Read the data in a pickle, or in a file of `torch.save`, without importing or calling anything that it names.

The unpickler gives every name a stand-in that only records its arguments. `plain` then turns the stand-ins for tensors,
arrays and TensorDicts into NumPy arrays and dicts. `torch.load(weights_only=True)` refuses verl's files.
"""

from __future__ import annotations

import io
import math
import pickle
import zipfile
from collections.abc import Callable
from functools import partial
from itertools import pairwise
from typing import IO, Any

import numpy as np

_STORAGES = {"Long": "int64", "Int": "int32", "Short": "int16", "Char": "int8", "Byte": "uint8", "Untyped": "uint8"}
_STORAGES |= {"Double": "float64", "Float": "float32", "Half": "float16", "BFloat16": "bfloat16", "Bool": "bool"}
_ZIP = b"PK\x03\x04"


class Recorded:
    """What the pickle asked for: a call of `name` with `args`, and then its `state` and items."""

    name = ""
    args: tuple[Any, ...]
    state: Any = None
    items: dict[Any, Any]

    def __new__(cls, *args: Any, **keywords: Any) -> Recorded:
        made = super().__new__(cls)
        made.args, made.items = args, {}
        return made

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __setitem__(self, key: Any, value: Any) -> None:
        self.items[key] = value

    def append(self, value: Any) -> None:
        self.items[len(self.items)] = value


class _Unpickler(pickle.Unpickler):
    def __init__(self, file: IO[bytes], storage: Callable[[str], bytes] | None = None) -> None:
        super().__init__(file)
        self._storage = storage

    def find_class(self, module: str, name: str) -> type[Recorded]:
        return type("Recorded", (Recorded,), {"name": name})

    def persistent_load(self, saved: Any) -> tuple[str, Callable[[], bytes]]:
        """Return a storage's dtype and a function that reads it. Only the columns that are used are ever read."""
        if self._storage is None:
            raise pickle.UnpicklingError("it refers to a storage that it does not hold")
        return _STORAGES.get(saved[1].name.removesuffix("Storage"), "uint8"), partial(self._storage, saved[2])


def load(file: IO[bytes]) -> Any:
    """Return the file's object, with `Recorded` in place of every instance of a class."""
    is_zip = file.read(len(_ZIP)) == _ZIP
    file.seek(0)
    if not is_zip:
        return _Unpickler(file).load()
    archive = zipfile.ZipFile(file)
    top = archive.namelist()[0].partition("/")[0]
    return _Unpickler(io.BytesIO(archive.read(f"{top}/data.pkl")), lambda key: archive.read(f"{top}/data/{key}")).load()


def plain(value: Any) -> Any:
    """Convert one level of a loaded object. A nested tensor gives a list of arrays, and an unknown class None."""
    if not isinstance(value, Recorded):
        return value
    return _CONVERTERS.get(value.name, lambda unknown: unknown.items or None)(value)


def _numbers(data: Any, dtype: str) -> np.ndarray:
    if (dtype := dtype.removeprefix("torch.")) == "bfloat16":  # NumPy lacks it. It is the upper half of a float32.
        return (np.frombuffer(data, "uint16").astype("uint32") << 16).view("float32")
    return np.frombuffer(data, dtype)


def _tensor(made: Recorded) -> np.ndarray:
    (dtype, read), offset, shape, strides = made.args[:4]
    flat = _numbers(read(), made.args[6].name if made.name.endswith("v3") else dtype)
    if math.prod(shape := plain(shape)) > len(flat):
        raise ValueError("a tensor is larger than its storage")
    return np.ndarray(shape, flat.dtype, flat, offset * flat.itemsize, [step * flat.itemsize for step in strides])


def _array(dtype: Recorded, shape: tuple[int, ...], data: Any, order: Any) -> Any:
    if isinstance(data, list):  # an array of objects
        return data
    return np.frombuffer(plain(data), dtype.args[0]).reshape(shape, order=order)


def _ragged(values: np.ndarray, offsets: np.ndarray, lengths: np.ndarray | None) -> list[np.ndarray]:
    rows = [values[start:stop] for start, stop in pairwise(offsets.tolist())]
    return rows if lengths is None else [row[:length] for row, length in zip(rows, lengths.tolist(), strict=True)]


def _nested(fields: dict[str, Any]) -> list[np.ndarray]:
    fields = {name.lstrip("_"): value for name, value in fields.items()}
    return _ragged(*(plain(fields.get(name)) for name in ("values", "offsets", "lengths")))


def _subclass(made: Recorded) -> Any:
    rebuild, _, args, state = made.args
    return _nested(state) if "_offsets" in state else plain(rebuild(*args))


def _consolidated(made: Recorded) -> dict[str, Any]:
    """Split a TensorDict whose tensors share one storage."""
    metadata, storage = plain(made.args[0]), plain(made.args[1])
    found: dict[str, Any] = {
        key: _numbers(storage[start:stop], dtype)[: math.prod(plain(shape))].reshape(plain(shape))
        for key, (dtype, shape, start, stop, *_) in metadata["leaves"].items()
    }
    for key in [key.removeprefix("<NJT_VALUES>") for key in found if key.startswith("<NJT_VALUES>")]:
        found[key] = _ragged(*(found.pop(f"<NJT_{part}>{key}", None) for part in ("VALUES", "OFFSETS", "LENGTHS")))
    return found


def _data_proto(made: Recorded) -> dict[str, Any]:
    """Return the tensors of verl's DataProto, and its ``meta_info``. It holds them as a file, or as bytes by name."""
    batch, _, meta_info = made.state
    if isinstance(batch := plain(batch), bytes):
        return {"batch": plain(load(io.BytesIO(batch))), "meta_info": plain(meta_info)}

    def tensor(*saved: Any) -> Any:
        if len(saved) == 2:
            return [tensor(*row) for row in saved[1]]
        return _numbers(plain(saved[2]), saved[0]).reshape(plain(saved[1]))

    return {"batch": {key: tensor(*saved) for key, saved in batch[2].items()}, "meta_info": plain(meta_info)}


_CONVERTERS: dict[str, Callable[[Recorded], Any]] = {
    "encode": lambda made: made.args[0].encode("latin-1"),  # how protocol 2 spells bytes
    "Size": lambda made: tuple(made.args[0]),
    "_rebuild_tensor_v2": _tensor,
    "_rebuild_tensor_v3": _tensor,
    "_rebuild_from_type_v2": _subclass,
    "_rebuild_njt": lambda made: _nested(made.args[0]),
    "_reconstruct": lambda made: _array(made.state[2], made.state[1], made.state[4], "F" if made.state[3] else "C"),
    "_frombuffer": lambda made: _array(made.args[1], made.args[2], made.args[0], made.args[3]),
    "scalar": lambda made: np.frombuffer(plain(made.args[1]), made.args[0].args[0])[0].item(),
    "TensorDict": lambda made: plain(made.state["_tensordict"]),
    "_make_td": lambda made: plain(made.args[1]["_tensordict"]),
    "_rebuild_tensordict_files_consolidated": _consolidated,
    "DataProto": _data_proto,
}
