"""The names in stored files stay as they are.

A capture is keyed by the names of dataclass fields, and its reader ignores a key that it does not know, so a renamed
field would lose a user's data without a word. stored_fields.txt lists every key by its path from the top of its file,
and every value of an enum or a Literal. It holds no class or module name: moving one changes only the imports below.
"""

import dataclasses
import json
from enum import Enum
from pathlib import Path
from typing import Annotated, Literal, get_args, get_origin, get_type_hints

import pytest
from pydantic import BaseModel

from difftest.bisect.answer import Details
from difftest.case import Case, load_case
from difftest.case.schema import schema as case_file_schema
from difftest.gate.baseline import _File as BaselineFile
from difftest.hunt.ledger import Ledger
from difftest.judge.saved import Trace
from difftest.judge.saved import _Listed as ListedCase
from difftest.judge.saved import load as load_capture
from difftest.report.results import Change, GateOutcome, ReportedCase
from difftest.report.shards import Shard
from difftest.trace.records import build, plain
from difftest.trace.settings import Setting, Settings

ROOTS = {
    "baseline": BaselineFile,
    "capture": ListedCase,
    "case": Case,
    "ledger": Ledger,
    "report.bisect": Details,
    "report.cases": ReportedCase,
    "report.gate": GateOutcome,
    "report.gate.changes": Change,
    "report.shard": Shard,
    "settings": Settings,
    "settings.values": Setting,
    "trace": Trace,
}
"""A type that is stored under a hint such as ``dict[str, Any]``, or under a protocol, needs a root of its own."""

HERE = Path(__file__).parent
SNAPSHOT = HERE / "stored_fields.txt"

every_capture = pytest.mark.parametrize(
    "capture", sorted(index.parent for index in HERE.rglob("capture.json")), ids=lambda folder: folder.parent.name
)


def fields_of(kind):
    if isinstance(kind, type) and issubclass(kind, BaseModel):
        return {field.alias or name: field.annotation for name, field in kind.model_fields.items()}
    if dataclasses.is_dataclass(kind):
        hints = get_type_hints(kind)
        return {field.name: hints[field.name] for field in dataclasses.fields(kind)}
    return {}


def names_in_type(kind, path):
    origin, arguments = get_origin(kind), get_args(kind)
    if origin is Literal:
        yield from (f"{path} = {value}" for value in arguments)
    elif origin is not None:
        for argument in arguments[:1] if origin is Annotated else arguments:
            yield from names_in_type(argument, path)
    elif isinstance(kind, type) and issubclass(kind, Enum):
        yield from (f"{path} = {member.value}" for member in kind)
    else:
        for name, hint in fields_of(kind).items():
            yield f"{path}.{name}"
            yield from names_in_type(hint, f"{path}.{name}")


def names_in_schema(schema, path):
    """A case file has keys that `Case` lacks, such as ``dtype`` and an input's ``file``."""
    yield from (f"{path} = {value}" for value in schema.get("enum", ()))
    for name, inner in schema.get("properties", {}).items():
        yield f"{path}.{name}"
        yield from names_in_schema(inner, f"{path}.{name}")
    for inner in (*schema.get("anyOf", ()), schema.get("items"), schema.get("additionalProperties")):
        if isinstance(inner, dict):
            yield from names_in_schema(inner, path)


def stored_names():
    names = {name for path, kind in ROOTS.items() for name in names_in_type(kind, path)}
    return names | set(names_in_schema(case_file_schema(), "case-file"))


def test_the_stored_names_are_those_of_the_snapshot():
    now, then = stored_names(), set(SNAPSHOT.read_text().splitlines())
    advice = {
        "Users' files hold these names, and the code no longer has them. Restore them. To drop or rename one, raise "
        f"the file's format and keep reading the old one; only then take it out of {SNAPSHOT.name}:": then - now,
        "These names are new. If they are meant to be stored, see that a file without them still loads, and add "
        f"these lines to {SNAPSHOT.name}:": now - then,
    }
    if now != then:
        lines = [line for text, names in advice.items() if names for line in (text, *sorted(names))]
        pytest.fail("\n".join(lines), pytrace=False)


def losses(stored, record, path):
    """The places in `stored` that are missing or different once `record` is written out again. It may gain keys."""

    def compare(then, now, path):
        if isinstance(then, dict) and isinstance(now, dict):
            for key, item in then.items():
                yield from compare(item, now[key], f"{path}.{key}") if key in now else [f"{path}.{key}"]
        elif isinstance(then, list) and isinstance(now, list) and len(then) == len(now):
            for pair in zip(then, now, strict=True):
                yield from compare(*pair, path)
        elif repr(then) != repr(now):  # NaN is not equal to itself
            yield path

    return sorted(set(compare(stored, json.loads(json.dumps(record, default=plain)), path)))


def content_of(path):
    return json.loads(path.read_bytes())["content"]


@every_capture
def test_a_capture_loses_nothing_when_loaded_and_written_again(capture):
    for listed, case in zip(content_of(capture / "capture.json"), load_capture(capture), strict=True):
        # They are written twice, and only the outer copy is read.
        assert listed["result"].pop("arguments") == listed["arguments"]
        assert losses(listed, build(ListedCase, listed), "capture") == []
        assert listed["files"]
        for name, (file, _) in listed["files"].items():
            stored = content_of(capture / "traces" / file)
            assert losses(stored, case.traces[name], "trace") == []
            for holder in (stored["evidence"]["plan"], *stored["evidence"]["aligned"]):
                assert losses(holder["settings"], build(Settings, holder["settings"]), "settings") == []


@pytest.mark.parametrize("path", sorted(HERE.glob("golden/cases/*.yaml")), ids=lambda path: path.stem)
def test_a_stored_case_file_loads(path):
    (listed,) = content_of(HERE / "golden" / path.stem / "capture/capture.json")
    assert {setup.name for setup in load_case(path).engines} == listed["files"].keys()
