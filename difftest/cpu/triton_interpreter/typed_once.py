"""Check each operation's types once, and not on every call.

Most of the interpreter's time goes to Triton's front end, which promotes types and broadcasts shapes before it asks a
builder for the arithmetic. The front end is a compiler's, so it never sees data: for the same types and constants it
makes the same calls. The first call of an operation records those, and later ones only repeat them.
"""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any

import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.interpreter import TensorHandle

_ARITHMETIC = ("add", "sub", "mul", "truediv", "floordiv", "mod", "and", "or", "xor", "lshift", "rshift")
_OPERATIONS = {
    *(f"__{side}{name}__" for name in _ARITHMETIC for side in ("", "r")),
    *(f"__{name}__" for name in ("lt", "le", "gt", "ge", "eq", "ne", "neg", "invert", "getitem")),
    *("to", "cast", "load", "store", "where", "arange", "program_id", "maximum", "minimum", "exp", "log", "abs"),
    *("full", "logical_and", "logical_or"),
}
_CONSTANT = ("get_", "create_splat", "create_make_range", "create_broadcast")
"""The builder's methods whose result depends on their arguments alone."""
_MAX_RECORDS = 10_000


class _Unknown(Exception):
    """An argument cannot be part of a key."""


@dataclass
class _Record:
    """An operation's calls to the builder. A slot is an index into its inputs, followed by each call's result."""

    calls: list[tuple[Callable[..., Any], list[Any], list[tuple[int, int]]]] = field(default_factory=list)
    """The method, its arguments, and the position and slot of each argument that varies."""
    result: dict[str, Any] = field(default_factory=dict)
    slot: int | None = None

    def repeat(self, slots: list[Any]) -> Any:
        for method, constants, varying in self.calls:
            arguments = constants.copy()
            for position, slot in varying:
                arguments[position] = slots[slot]
            slots.append(method(*arguments))
        result = object.__new__(tl.tensor)
        result.__dict__.update(self.result)
        if self.slot is not None:
            result.handle = slots[self.slot]
        return result


class _Recorder:
    """A builder that records its calls."""

    def __init__(self, builder: Any, inputs: list[Any]) -> None:
        self._builder, self._record, self._complete = builder, _Record(), True
        self._values, self._constants = inputs.copy(), [None]

    def __getattr__(self, name: str) -> Any:
        method = getattr(self._builder, name)

        def call(*arguments: Any, **keywords: Any) -> Any:
            result = method(*arguments, **keywords)
            varying = [(n, slot) for n, value in enumerate(arguments) if (slot := self._slot(value)) is not None]
            nested = (item for value in arguments if isinstance(value, list | tuple) for item in value)
            self._complete &= not keywords and not any(isinstance(item, TensorHandle) for item in nested)
            if not varying and name.startswith(_CONSTANT):
                self._constants.append(result)
            else:
                constants = [None if self._slot(value) is not None else value for value in arguments]
                self._record.calls.append((method, constants, varying))
                self._values.append(result)
            return result

        return call if callable(method) else method

    def _slot(self, value: Any) -> int | None:
        if not isinstance(value, TensorHandle):
            return None
        slot = next((slot for slot, known in enumerate(self._values) if known is value), None)
        self._complete &= slot is not None or any(known is value for known in self._constants)
        return slot

    def finish(self, result: Any) -> _Record | None:
        """Return the record, or None if repeating its calls would not give `result`."""
        if type(result) is not tl.tensor:
            return None
        record = self._record
        record.slot = self._slot(result.handle)
        _type_key(result)
        record.result = vars(result) | ({} if record.slot is None else {"handle": None})
        return record if self._complete else None


def install() -> None:
    """Call this before Triton's builtins are patched."""
    original = interpreter._patch_attr

    def patch(owner: Any, name: str, member: Any, builder: Any, scope: Any) -> None:
        original(owner, name, member, builder, scope)
        if name in _OPERATIONS and owner in (tl, tl.core, tl.math, tl.tensor):
            setattr(owner, name, _recorded(getattr(owner, name), builder))

    interpreter._patch_attr = patch


def _recorded(operation: Callable[..., Any], builder: Any) -> Callable[..., Any]:
    semantic = interpreter.interpreter_semantic
    records: dict[Hashable, _Record | None] = {}

    def call(*arguments: Any, **keywords: Any) -> Any:
        keywords.pop("_semantic", None)
        inputs: list[Any] = []
        try:
            key = (*[_key(value, inputs) for value in (*arguments, *keywords.values())], *keywords)
        except _Unknown:
            return operation(*arguments, **keywords)
        if semantic.builder is not builder:  # another operation is being recorded
            return operation(*arguments, **keywords)
        if (record := records.get(key)) is not None:
            return record.repeat(inputs)
        # If one value is given twice, the record could not tell which argument a call uses.
        if key in records or len(records) > _MAX_RECORDS or len(set(map(id, inputs))) < len(inputs):
            return operation(*arguments, **keywords)
        semantic.builder = recorder = _Recorder(builder, inputs)
        try:
            result = operation(*arguments, **keywords)
        finally:
            semantic.builder = builder
        records[key] = recorder.finish(result)
        return result

    return call


def _key(value: Any, inputs: list[Any]) -> Hashable:
    """Return all that the front end can know of `value`. Add a tensor's handle to `inputs`."""
    kind: Any = type(value)
    if kind is tl.tensor:
        inputs.append(value.handle)
        return value.__dict__.get("_type_key") or _type_key(value)
    if kind is tl.constexpr:
        return "constexpr", _key(value.value, inputs)
    if kind in (int, float, bool, str, slice) or value is None:
        return kind, repr(value)  # 0.0 equals -0.0, and NaN does not equal itself
    if kind is tl.dtype:
        return kind, value.name
    if kind in (tuple, list):
        return kind, *[_key(item, inputs) for item in value]
    raise _Unknown


def _type_key(tensor: Any) -> str:
    tensor._type_key = key = f"{tensor.dtype.name} {[size.value for size in tensor.shape]}"
    return key
