"""Apply command-line flags, which override the case files."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from difftest.case import deployments, locations
from difftest.case.case_file import Draft, read_plain
from difftest.case.command.line import read_line
from difftest.case.document import parse_yaml
from difftest.case.inputs import InputFile, Inputs
from difftest.case.lora import read_lora, with_adapters
from difftest.case.model import Case, Setup
from difftest.case.place import Place
from difftest.case.reload import read_reload
from difftest.case.setups import REFERENCE, read_engines, setup_name
from difftest.case.text_file import shown
from difftest.case.wording import quote, unknown
from difftest.registry import known_engines

_PLAIN_FLAGS = {
    "dtype": "--dtype",
    "layers": "--layers",
    "tensor_parallel": "--tp",
    "pipeline_parallel": "--pp",
    "expert_parallel": "--ep",
    "data_parallel": "--dp",
    "revision": "--revision",
    "trust_remote_code": "--trust-remote-code",
    "decode_steps": "--decode-steps",
    "timeout": "--timeout",
    "effort": "--effort",
}


@dataclass(frozen=True, kw_only=True)
class Overrides:
    """The case keys that flags set. None or empty means that the flag was not given."""

    engines: Sequence[str] = ()
    """Engine or setup names. Here and in `dtypes`, an item may be a comma-separated list."""
    engines_flag: str = "--engines"
    """The flag that gave `engines`, for error messages."""
    commands: Sequence[str] = ()
    """Launch lines, which replace the case's setups."""
    dtypes: Sequence[str] = ()
    layers: int | None = None
    tensor_parallel: int | None = None
    pipeline_parallel: int | None = None
    expert_parallel: int | None = None
    data_parallel: int | None = None
    prompts: Sequence[str] = ()
    inputs: Path | None = None
    column: str | None = None
    limit: int | None = None
    args: Sequence[str] = ()
    """Engine arguments, each as ``ENGINE.KEY=VALUE``."""
    lora: Sequence[str] = ()
    """Adapters, each as the case key spells one."""
    reload: str | None = None
    reference_model: str | None = None
    revision: str | None = None
    trust_remote_code: bool | None = None
    decode_steps: int | None = None
    timeout: float | None = None
    effort: str | None = None
    available: Callable[[Setup], bool] = lambda setup: True
    """The filter for the default engines, when a case names none and `args` requires an explicit list."""

    def arguments(self, case: Case, dtype: str | None) -> list[str]:
        """Return the `difftest run` arguments that reproduce `case` in this one dtype."""
        target = shown(case.source or Path(str(case.model)))
        if target.startswith("-") or (not case.source and target != case.model):
            target = f"./{target}"
        flags: dict[str, Sequence[object]] = {flag: [vars(self).get(key)] for key, flag in _PLAIN_FLAGS.items()}
        flags["--dtype"] = [dtype or "auto"] if self.dtypes or len(case.dtypes) > 1 else []
        flags |= {"--engines": self.engines, "--prompt": self.prompts, "--inputs": [self.inputs], "--arg": self.args}
        flags |= {"--column": [self.column], "--limit": [self.limit]}
        flags |= {"--reference-model": [self.reference_model], "--reload": [self.reload]}
        # Without a case file, the target may have been an adapter, which the case has replaced by its base model.
        named = [f"{one.name}={one.path}" for one in case.lora if one.path and not case.source]
        flags["--lora"] = [*named[: len(case.lora) - len(self.lora)], *self.lora]
        flags["--command"] = [read_line(text, Place("--command")).shown for text in self.commands]
        words = [target]
        for flag, values in flags.items():
            for value in (value for value in values if value is not None):
                words += [flag] if value is True else [flag, str(value)]
        return words


def command_model(overrides: Overrides) -> str | None:
    """Return the model that --command names, if it is given and names one."""
    return deployments.model_of(_command_setups(overrides, {}), None, Place("--command"))


def _command_setups(overrides: Overrides, defined: dict[str, Setup]) -> tuple[Setup, ...]:
    place = Place("--command")
    return (
        read_engines(deployments.flag_setups(overrides.commands, place), place, defined) if overrides.commands else ()
    )


def apply_overrides(case: Case, draft: Draft, overrides: Overrides) -> Case:
    update = _plain(overrides) | _inputs(overrides)
    if commands := _command_setups(overrides, draft.setups):
        deployments.model_of(commands, case.model, Place("--command"))
        update["engines"], draft = commands, Draft(draft.fields, draft.setups | {s.name: s for s in commands})
    if overrides.engines:
        flag = f"{overrides.engines_flag}, for {case.name}" if case.source else overrides.engines_flag
        update["engines"] = read_engines(",".join(overrides.engines), Place(flag), draft.setups)
        if commands and not any(setup.command for setup in update["engines"]):
            update["engines"] = (*commands, *update["engines"])
    if overrides.reference_model is not None:
        model = locations.checkpoint(overrides.reference_model, Place("--reference-model"))
        update["reference"] = case.reference.model_copy(update={"model": model})
    if overrides.lora:
        update["lora"] = read_lora([_text_or_mapping(text, "--lora") for text in overrides.lora], Place("--lora"))
    if overrides.reload is not None:
        update["reload"] = read_reload(_text_or_mapping(overrides.reload, "--reload"), Place("--reload"))
    case = case.model_copy(update=update)
    return with_adapters(_with_args(case, overrides) if overrides.args else case)


def _text_or_mapping(text: str, flag: str) -> Any:
    return parse_yaml(text, flag)[0] if text.lstrip().startswith("{") else text


def _plain(overrides: Overrides) -> dict[str, Any]:
    dtypes = [name for item in overrides.dtypes for name in item.split(",")]
    given = vars(overrides) | {"dtype": dtypes or None}
    update: dict[str, Any] = {}
    for key, flag in _PLAIN_FLAGS.items():
        if given[key] is not None:
            update |= read_plain({key: given[key]}, Place(flag))
    return update


def _inputs(overrides: Overrides) -> dict[str, Any]:
    prompts = enumerate(overrides.prompts, start=1)
    inputs = Inputs([({"prompt": text}, Place("--prompt"), f"prompt-{number}") for number, text in prompts])
    for key in ("column", "limit"):
        if (value := getattr(overrides, key)) is not None:
            if overrides.inputs is None:
                raise Place(f"--{key}").error(f'this goes with --inputs. In a case file, write "{key}" beside "file".')
            Place(f"--{key}").parse(InputFile, {"file": str(overrides.inputs), key: value})
    if overrides.inputs is not None:
        inputs.add_file(locations.existing_file(overrides.inputs, Place("--inputs")), overrides.column, overrides.limit)
    return inputs.fields() if inputs.entries else {}


def _with_args(case: Case, overrides: Overrides) -> Case:
    """Apply each ``--arg`` to the setups that it names."""
    setups = {setup.name: setup for setup in (*case.candidates, case.reference)}
    named: set[str] = set()
    for text in overrides.args:
        names, keys, value = _parse_arg(text, setups)
        named.update(names)
        for name in names:
            setups[name] = setups[name].model_copy(update={"args": _assign(setups[name].args, keys, value)})
    reference = setups.pop(REFERENCE)
    if case.engines is None and named == {REFERENCE}:
        return case.model_copy(update={"reference": reference})
    kept = [setup for setup in setups.values() if case.engines or setup.name in named or overrides.available(setup)]
    return case.model_copy(update={"reference": reference, "engines": tuple(kept)})


def _parse_arg(text: str, setups: dict[str, Setup]) -> tuple[list[str], list[str], Any]:
    """Split ``ENGINE.KEY=VALUE`` into the matching setups' names, the key path and the parsed value."""
    address, equals, value = text.partition("=")
    # A setup's name may contain dots, as in "vllm-0.34".
    target = max((name for name in setups if address.startswith(name + ".")), key=len, default=address.split(".")[0])
    keys = address[len(target) + 1 :].split(".")
    if not equals or not all(keys):
        raise Place("--arg").error(f"expected ENGINE.KEY=VALUE, such as vllm.block_size=16, found {quote(address)}.")
    engine = known_engines().get(target.lower())
    names = [name for name, setup in setups.items() if name == setup_name(target) or setup.engine == engine]
    if not names:
        problem = f"{quote(target)} is not among the engines of this run: {', '.join(setups)}."
        raise Place("--arg").error(problem if engine else unknown("engine", target, setups))
    if len(names) > 1 and REFERENCE in names:
        names.remove(REFERENCE)
    parsed = parse_yaml(value, f"--arg {address}")[0] if value else ""
    return names, [keys[0].replace("-", "_"), *keys[1:]], parsed


def _assign(args: Any, keys: list[str], value: Any) -> dict[str, Any]:
    """Return a copy of `args` with `value` set at the nested path `keys`."""
    current = args if isinstance(args, dict) else {}
    return current | {keys[0]: _assign(current.get(keys[0]), keys[1:], value) if keys[1:] else value}
