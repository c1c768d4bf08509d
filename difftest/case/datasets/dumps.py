"""Read the binary files in which RL frameworks dump rollouts. `rollouts` makes an input of each row."""

import pickle
import zipfile
import zlib
from collections.abc import Callable, Iterator
from typing import IO, Any

from difftest.case.datasets import rollouts
from difftest.case.datasets.source import Row, Source

_DAMAGED = (pickle.PickleError, zipfile.BadZipFile, zlib.error, EOFError, ValueError, TypeError, LookupError)
_WRAPPERS = ("samples", "rollout_data", "tensordict", "batch", "gen_batch")
"""The keys under which slime and verl keep the rollouts."""
_SPLIT = ("prompt_ids", "prompt_mask", "completion_ids", "completion_mask", "completion_logprobs", "temperatures")
_FLAT = ("token_ids", "mask", "logprobs", "temperatures")
"""The first fields of prime-rl's samples, which it writes without names. Earlier releases split off the prompt."""

Reader = Callable[[IO[bytes]], Iterator[dict[str, Any]]]


def pickled(source: Source) -> Iterator[Row]:
    return _rows(source, _unpickled, "a dump of verl or slime")


def packed(source: Source) -> Iterator[Row]:
    return _rows(source, _unpacked, "prime-rl's batch of rollouts")


def _rows(source: Source, read: Reader, kind: str) -> Iterator[Row]:
    with source.opened() as file:
        try:
            for number, value in enumerate(read(file), start=1):
                yield Row(value, source.row_place(number), number, is_rollout=True)
        except (*_DAMAGED, AttributeError, OverflowError, RecursionError) as error:
            problem = str(error).rstrip(".") or type(error).__name__
            advice = "If it is complete, write its token_ids, completion_ids and logprobs as JSON Lines."
            raise source.place().error(f"cannot be read as {kind}: {problem}. {advice}") from None


def _unpickled(file: IO[bytes]) -> Iterator[dict[str, Any]]:
    from difftest.case.datasets.pickles import load, plain  # this imports NumPy

    def listed(value: Any) -> Any:
        value = plain(value)
        return [*map(plain, value)] if isinstance(value, list | tuple) else getattr(value, "tolist", lambda: value)()

    def known(columns: dict[str, Any]) -> dict[str, Any]:
        return {name: plain(value) for name, value in columns.items() if name in rollouts.COLUMNS}

    found, shared = plain(load(file)), dict[str, Any]()
    while isinstance(found, dict) and (key := next((key for key in _WRAPPERS if key in found), None)):
        shared |= {
            name: value for name, value in known(found.get("meta_info") or {}).items() if name in rollouts.SAMPLING
        }
        found = plain(found[key])
    if isinstance(found, dict):  # a column for each field
        columns = {name: column for name, column in known(found).items() if hasattr(column, "__len__")}
        found = columns and (dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True))
    if not found or isinstance(found, bytes | int | str):
        raise ValueError("it holds no rollouts")
    for row in found:
        yield shared | {name: listed(value) for name, value in known(plain(row)).items()}


def _unpacked(file: IO[bytes]) -> Iterator[dict[str, Any]]:
    import msgpack

    batch = msgpack.unpackb(file.read(), strict_map_key=False)
    if not (isinstance(batch, list) and len(batch) > 1 and isinstance(batch[1], int | float)):
        raise ValueError("it is not a list of samples and a step")
    shared = {"temperature": batch[1]} if isinstance(batch[1], float) else {}
    for sample in batch[0]:
        is_split = len(sample) > 4 and isinstance(sample[4], list)  # the flat layout has the environment's name there
        fields = zip(_SPLIT if is_split else _FLAT, sample, strict=False)
        yield shared | {name: value for name, value in fields if isinstance(value, list)}
