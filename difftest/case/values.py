"""The value types of case keys, with the spellings that each accepts."""

import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

from packaging.specifiers import InvalidSpecifier, SpecifierSet
from packaging.version import InvalidVersion, Version
from pydantic import AfterValidator, BeforeValidator, Field, PlainValidator

from difftest.case.wording import describe, quote, unknown
from difftest.findings import Code, Stage
from difftest.trace import effort, paths, task
from difftest.trace.media import KINDS
from difftest.trace.settings import Setting

_DTYPES = {
    **dict.fromkeys(["float32", "fp32", "f32", "float"], "float32"),
    **dict.fromkeys(["bfloat16", "bf16"], "bfloat16"),
    **dict.fromkeys(["float16", "fp16", "f16", "half"], "float16"),
}
_MODALITIES = {"text": "text"} | {word: name for name, kind in KINDS.items() for word in (name, kind.key)}
_PYTEST_MARKERS = ("skip", "skipif", "xfail", "parametrize", "usefixtures", "filterwarnings", "timeout")


def _listed(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else [value]


def _distinct(values: tuple[Any, ...]) -> tuple[Any, ...]:
    return tuple(dict.fromkeys(values))


def _not_boolean(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError(f"expected a number, found {describe(value)}.")
    return value


def _one_of(kind: str, spellings: Mapping[str, Any]) -> Callable[[Any], Any]:
    def normalise(value: Any) -> Any:
        word = str(value).strip().lower()
        if word not in spellings:
            raise ValueError(unknown(kind, str(value), map(str, spellings.values())))
        return spellings[word]

    return normalise


def _dtype(value: Any) -> str | None:
    word = str(value).strip().lower().removeprefix("torch.")
    if value is None or word == "auto":
        return None
    if word not in _DTYPES:
        raise ValueError(f"unknown dtype {describe(value)}. Choose from: float32, bfloat16, float16, auto.")
    return _DTYPES[word]


def _dtypes(values: tuple[str | None, ...]) -> tuple[str | None, ...]:
    if None in values and len(set(values)) > 1:
        raise ValueError('"auto" may be one of the other dtypes in this list. Name each dtype.')
    return _distinct(values)


def _version(text: str) -> str:
    bare = text.strip().removeprefix("==").strip().removeprefix("v")
    try:
        Version(bare)
    except InvalidVersion:
        raise ValueError(f'{quote(text)} is not one release, such as "0.35.0". For a range, use "packages".') from None
    return bare


def _specifier(text: str) -> str:
    text = text.strip()
    if re.match(r"v?\d", text):
        text = "==" + text
    try:
        SpecifierSet(text)
    except InvalidSpecifier:
        raise ValueError(f'{quote(text)} is not a range of versions, such as ">=0.34,<0.36".') from None
    return text


def _tag(text: str) -> str:
    if not re.fullmatch(r"[^\W_][\w.+-]*", text):
        raise ValueError(f"{quote(text)} cannot be a tag. Use letters, digits and _.+- as in [nightly, large-model].")
    if text in _PYTEST_MARKERS:
        raise ValueError(f"{quote(text)} cannot be a tag, since pytest would act on it. Choose another word.")
    return text


def _environment(variables: Any) -> Any:
    for name, value in variables.items() if isinstance(variables, dict) else ():
        if not name or "=" in name or "\0" in f"{name}{value}":
            raise ValueError(f"{quote(name.partition('=')[0])} is not a valid variable. Write NAME: value.")
    return variables


def _media_file(value: Any) -> Path | str:
    if not isinstance(value, str | Path):
        raise ValueError(f"expected a path, found {describe(value)}.")
    return value if str(value).startswith("data:") else Path(value)


OneOrMany = BeforeValidator(_listed)
Text = Annotated[str, Field(min_length=1)]
Natural = Annotated[int, Field(ge=0, lt=2**63), BeforeValidator(_not_boolean)]
Positive = Annotated[int, Field(ge=1, lt=2**63), BeforeValidator(_not_boolean)]
Number = Annotated[float, Field(allow_inf_nan=False), BeforeValidator(_not_boolean)]
Amount = Annotated[float, Field(ge=0, allow_inf_nan=False), BeforeValidator(_not_boolean)]
Share = Annotated[float, Field(ge=0, le=1, allow_inf_nan=False), BeforeValidator(_not_boolean)]
Limit = Annotated[float, Field(gt=0, le=1_000_000, allow_inf_nan=False), BeforeValidator(_not_boolean)]
TokenIds = Annotated[tuple[Natural, ...], Field(min_length=1)]
MediaFiles = Annotated[tuple[Annotated[Path | str, PlainValidator(_media_file)], ...], OneOrMany]
Dtypes = Annotated[
    tuple[Annotated[str | None, BeforeValidator(_dtype)], ...], Field(min_length=1), OneOrMany, AfterValidator(_dtypes)
]
Modality = Annotated[Literal["text", "image", "audio", "video"], BeforeValidator(_one_of("modality", _MODALITIES))]
Modalities = Annotated[tuple[Modality, ...], Field(min_length=1), OneOrMany, AfterValidator(_distinct)]
PathName = Annotated[str, BeforeValidator(_one_of("serving path", {name: name for name in paths.OPTIONAL}))]
Paths = Annotated[tuple[PathName, ...], OneOrMany, AfterValidator(_distinct)]
Effort = Annotated[effort.Effort, BeforeValidator(_one_of("effort", {name: name for name in effort.EFFORTS}))]
Task = Annotated[task.Task, BeforeValidator(_one_of("task", {name: name for name in task.TASKS}))]
StageName = Annotated[Stage, BeforeValidator(_one_of("stage", {stage.value: stage for stage in Stage}))]
FindingCode = Annotated[str, BeforeValidator(_one_of("code", {code.value: code.value for code in (*Code, *Setting)}))]
Release = Annotated[str, AfterValidator(_version)]
Releases = Annotated[Text, AfterValidator(_specifier)]
Tags = Annotated[tuple[Annotated[str, AfterValidator(_tag)], ...], OneOrMany, AfterValidator(_distinct)]
Environment = Annotated[dict[str, str], BeforeValidator(_environment)]
