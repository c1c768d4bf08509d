"""Write and read ``report.json``, and convert results to and from JSON."""

import dataclasses
import json
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from difftest import __version__
from difftest.errors import BadUsage
from difftest.findings import CaseResult, EngineResult, Finding, Gap
from difftest.report.folder import write_text
from difftest.report.results import GateOutcome, ReportedCase, merge_reports
from difftest.report.shards import FinishedShard, Shard, check_complete, finished
from difftest.trace import format1

FORMAT = 1
FILE_NAME = "report.json"
_IMPLIED = {Finding: format1.finding, Gap: format1.gap, EngineResult: format1.engine_result}
_adapter: Callable[[type], TypeAdapter[CaseResult]] = cache(TypeAdapter)


def to_json(value: Any) -> Any:
    """Convert a result to plain JSON values, omitting each optional key whose value `format1` would infer.

    NaN and infinity become strings, because JSON lacks them and null means "does not apply".
    """
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else str(float(value))
    if value is None or isinstance(value, int):
        return value
    if dataclasses.is_dataclass(value):
        names = [field.name for field in dataclasses.fields(value)]
        if isinstance(value, EngineResult):
            names.insert(names.index("findings"), "first_divergence")
        fields = {name: to_json(getattr(value, name)) for name in names}
        implied = _IMPLIED[type(value)](fields) if type(value) in _IMPLIED else {}
        return {name: item for name, item in fields.items() if name not in implied or implied[name] != item}
    if isinstance(value, Mapping):
        return {str(key): to_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [to_json(item) for item in value]
    # Measures may be NumPy's scalars or arrays.
    return to_json(value.tolist()) if hasattr(value, "tolist") else str(value)


def from_json(data: dict[str, Any]) -> CaseResult:
    adapter = _adapter(ReportedCase if isinstance(data, dict) and "arguments" in data else CaseResult)
    adapter.validate_python(data)  # validated first, so that the error names the malformed key
    return adapter.validate_python(data | {"engines": [*map(_filled_in, data.get("engines", ()))]})


def _filled_in(engine: dict[str, Any]) -> dict[str, Any]:
    """Return an engine's record with the omitted optional keys restored."""
    findings = [format1.finding(finding) | finding for finding in engine.get("findings", ())]
    gaps = [format1.gap(gap) | gap for gap in engine.get("gaps", ())]
    return format1.engine_result(engine) | engine | {"findings": findings, "gaps": gaps}


class RunningReport:
    """A report.json that is rewritten after every case. It caches each case's text: encoding hundreds takes minutes."""

    def __init__(self) -> None:
        self._encoded: dict[int, tuple[CaseResult, str]] = {}

    def write(
        self, folder: Path, results: Iterable[CaseResult], gate: GateOutcome | None = None, shard: Shard | None = None
    ) -> Path:
        """Write the file. A result that has changed since the last call must be a new object, not a mutated one."""
        cases = ",".join(self._case(index, result) for index, result in enumerate(results))
        head = _text({"format": FORMAT, "difftest": __version__, "gate": gate, "shard": shard}).removesuffix("\n}")
        return write_text(folder / FILE_NAME, f'{head},\n  "cases": [{cases}\n  ]\n}}\n')

    def _case(self, index: int, result: CaseResult) -> str:
        if index not in self._encoded or self._encoded[index][0] != result:
            self._encoded[index] = result, f"\n{_text(result)}".replace("\n", "\n    ")
        return self._encoded[index][1]


def _text(value: Any) -> str:
    return json.dumps(to_json(value), indent=2, allow_nan=False)


def read_reports(paths: Sequence[Path]) -> list[CaseResult]:
    """Read the reports of a CI matrix as one run. Refuse a set of shards that is not complete."""
    parts = {path: read_part(path) for path in paths}
    check_complete([(path, shard) for path in paths if (shard := parts[path][1])])
    return merge_reports([(path, results) for path, (results, _) in parts.items()])


def read_report(path: Path) -> list[CaseResult]:
    """Read the report of a finished run. `path` is the file or its folder."""
    return read_part(path)[0]


def read_part(path: Path) -> tuple[list[CaseResult], FinishedShard | None]:
    """Read a report as `read_report` does, and also return its shard, if it has one."""
    path = path / FILE_NAME if path.is_dir() else path
    try:
        content = json.loads(path.read_bytes())
        if content["format"] > FORMAT:
            raise BadUsage(f"{path} has format {content['format']}, and this difftest reads {FORMAT}. Upgrade it.")
        results = [from_json(case) for case in content["cases"]]
        shard = None if content.get("shard") is None else TypeAdapter(Shard).validate_python(content["shard"])
    except OSError as error:
        raise BadUsage(f"{path}: cannot be read: {error.strerror}. Give a {FILE_NAME}, or its folder.") from None
    except ValidationError as error:
        first = error.errors()[0]
        raise BadUsage(
            f"{path}: not a report of difftest: {'.'.join(map(str, first['loc']))}: {first['msg']}."
        ) from None
    except (ValueError, TypeError, KeyError, RecursionError):
        raise BadUsage(f"{path}: truncated, or not a {FILE_NAME} of difftest.") from None
    for case in results:
        if not case.engines or any(engine.unfinished for engine in case.engines):
            raise BadUsage(f"{path}: its run ended before {case.id} was tested. Run it again.")
    if shard and not (1 <= shard.index <= shard.count and len(results) == shard.size):
        raise BadUsage(f"{path}: its {len(results)} runs are not all of shard {shard}. Run it again.")
    arguments = next((case.arguments for case in results if isinstance(case, ReportedCase)), [])
    return results, finished(shard, arguments) if shard else None
