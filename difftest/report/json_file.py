"""``report.json``, and results to and from JSON."""

import dataclasses
import json
import math
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from difftest.errors import CouldNotTest
from difftest.findings import CaseResult, EngineResult

FORMAT = 1
FILE_NAME = "report.json"


def to_json(value: Any) -> Any:
    """JSON has no NaN or infinity, and null would read as "does not apply", so those become text."""
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else str(float(value))
    if value is None or isinstance(value, int):
        return value
    if dataclasses.is_dataclass(value):
        names = [field.name for field in dataclasses.fields(value)]
        if isinstance(value, EngineResult):
            names.insert(names.index("findings"), "first_divergence")
        return {name: to_json(getattr(value, name)) for name in names}
    if isinstance(value, Mapping):
        return {str(key): to_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [to_json(item) for item in value]
    # Measures may be NumPy's scalars or arrays.
    return to_json(value.tolist()) if hasattr(value, "tolist") else str(value)


def from_json(data: dict[str, Any]) -> CaseResult:
    return TypeAdapter(CaseResult).validate_python(data)


def write_report(folder: Path, results: Iterable[CaseResult]) -> Path:
    path = folder / FILE_NAME
    text = json.dumps({"format": FORMAT, "cases": to_json(list(results))}, indent=2, allow_nan=False)
    partial = folder / f".{FILE_NAME}.{os.getpid()}"
    try:
        try:
            partial.write_text(text + "\n", encoding="ascii")
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        raise CouldNotTest(f"{path}: cannot be written: {error.strerror}.") from None
    return path
