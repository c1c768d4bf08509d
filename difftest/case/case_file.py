"""Read one case file, and merge its keys over the defaults."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from difftest.case import deployments, locations, values
from difftest.case.document import read_document
from difftest.case.inputs import read_inputs
from difftest.case.lora import read_lora
from difftest.case.model import Expectation, Options, Requires, Setup, Tiny, Tolerance
from difftest.case.place import Place
from difftest.case.reload import read_reload
from difftest.case.setups import REFERENCE, known_engines, read_engines, read_reference, setup_name
from difftest.case.speculation import read_speculative
from difftest.case.wording import describe, unknown

FORMAT = 1


class _Plain(Options):
    """The keys that can be validated without a file's folder or other keys."""

    dtype: values.Dtypes = (None,)


_OWN_READER = ("format", "model", "lora", "reload", "engines", "reference", "inputs", "expect", "speculative")
_KEYS = (*_OWN_READER, *_Plain.model_fields)


@dataclass(frozen=True)
class Draft:
    """The merged contents of the files read so far, before flags are applied."""

    fields: dict[str, Any] = field(default_factory=dict)
    """The `Case` fields that some file has set."""
    setups: dict[str, Setup] = field(default_factory=dict)
    """Every setup that any of the files defined, by name."""


def read_plain(data: dict[str, Any], place: Place) -> dict[str, Any]:
    """Validate the `_Plain` keys in `data`, and return them by `Case` field name. Other keys are ignored."""
    data = {key: value for key, value in data.items() if key in _Plain.model_fields}
    for key, model in (("tolerance", Tolerance), ("requires", Requires)):
        if key in data:
            data[key] = (place / key).parse(model, data[key])
    plain = place.parse(_Plain, data)
    return {"dtypes" if key == "dtype" else key: getattr(plain, key) for key in data}


def read_case_file(path: Path, defaults: Draft) -> Draft:
    """Return `defaults` with the keys of the file at `path` merged over them."""
    document, place = read_document(path)
    if document is None:
        return defaults
    if isinstance(document, dict):
        _check_format(document.get("format", FORMAT), place / "format")
    data = place.mapping(document, _KEYS)
    fields, setups = read_plain(data, place), dict(defaults.setups)
    if "model" in data:
        fields["model"] = _model(data["model"], place / "model")
    if "lora" in data:
        fields["lora"] = read_lora(data["lora"], place / "lora")
    if "reload" in data:
        fields["reload"] = read_reload(data["reload"], place / "reload")
    if "engines" in data:
        fields["engines"] = read_engines(data["engines"], place / "engines", defaults.setups)
        setups |= {setup.name: setup for setup in fields["engines"]}
        # A command from a farther file gives way to this file's model, as any default does.
        own = [s for s in fields["engines"] if s.command is not getattr(defaults.setups.get(s.name), "command", None)]
        chosen = own if "model" in data else fields["engines"]
        if model := deployments.model_of(chosen, fields.get("model"), place / "engines"):
            fields["model"] = model
    if "reference" in data:
        fields["reference"] = setups[REFERENCE] = read_reference(data["reference"], place / "reference", setups)
    if "inputs" in data:
        fields |= read_inputs(data["inputs"], place / "inputs")
    if "speculative" in data:
        fields["speculative"] = read_speculative(data["speculative"], place / "speculative")
    if "expect" in data:
        fields["expect"] = _expectations(data["expect"], place / "expect", setups)
    return Draft(defaults.fields | fields, setups)


def _check_format(value: Any, place: Place) -> None:
    if isinstance(value, bool) or not str(value).isdecimal() or int(value) < 1:
        raise place.invalid(f"expected {FORMAT}, found {describe(value)}.")
    if int(value) > FORMAT:
        raise place.error(f"this file has format {value}, and this difftest reads format {FORMAT}. Upgrade difftest.")


def _model(value: Any, place: Place) -> str | Tiny:
    if isinstance(value, dict):
        return place.parse(Tiny, value)
    if not isinstance(value, str):
        raise place.invalid(f"expected a hub id, a folder or {{tiny: MODEL_TYPE}}, found {describe(value)}.")
    return locations.checkpoint(value, place)


def _expectations(value: Any, place: Place, setups: dict[str, Setup]) -> tuple[Expectation, ...]:
    if not isinstance(value, list):
        return (_expectation(value, place, setups),)
    return tuple(_expectation(item, place / index, setups) for index, item in enumerate(value))


def _expectation(value: Any, place: Place, setups: dict[str, Setup]) -> Expectation:
    expectation = place.parse(Expectation, value)
    names = [name for name in setups if name != REFERENCE]
    name = setup_name(expectation.engine)
    if name not in names and name not in known_engines():
        raise (place / "engine").error(unknown("engine or setup", name, [*names, *known_engines()]))
    return expectation.model_copy(update={"engine": name if name in names else known_engines()[name]})
