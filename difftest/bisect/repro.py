"""repro.yaml: a case that shows the finding under `difftest run`, from any folder."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import yaml

from difftest.bisect.answer import Shrunk
from difftest.case import Case, Input, Setup
from difftest.case.document import Dumper

FILE_NAME = "repro.yaml"
_COPIED = (
    "lora",
    "reload",
    "revision",
    "task",
    "layers",
    "tensor_parallel",
    "pipeline_parallel",
    "expert_parallel",
    "data_parallel",
    "speculative",
    "modalities",
    "effort",
    "tolerance",
    "timeout",
    "disk_budget",
    "trust_remote_code",
)


def candidates(case: Case, shrunk: Shrunk | None) -> Iterator[Case]:
    """Yield possible reproductions, from the smallest up to `case` itself.

    The smallest may not be enough, since a fault can need a serving path or other inputs in the same batch.
    """
    choices = [(), *((path,) for path in case.paths)]
    if shrunk is not None:
        given = Input(
            name="shrunk", token_ids=tuple(shrunk.token_ids), completion_ids=tuple(shrunk.completion_ids) or None
        )
        small = case.model_copy(update={"inputs": (given,), "decode_steps": 0})
        yield from (small.model_copy(update={"paths": paths}) for paths in choices)
    yield from (case.model_copy(update={"paths": paths}) for paths in choices if len(paths) < len(case.paths))
    yield case


def content(case: Case, dtype: str | None, setup: Setup) -> dict[str, Any]:
    """Return the keys of repro.yaml. They work from any folder, since the paths in a loaded case are absolute."""
    plain = case.model_dump(mode="json", exclude_defaults=True)
    keys = {"model": plain["model"], "dtype": dtype, **{key: plain.get(key) for key in _COPIED}}
    keys |= {"engines": {setup.name: _setup(setup)}, "reference": _setup(case.reference), "inputs": plain.get("inputs")}
    keys |= {"decode_steps": case.decode_steps, "paths": list(case.paths)}
    return {key: value for key, value in keys.items() if value is not None}


def text(keys: dict[str, Any], redact: Callable[[Any], Any]) -> str:
    """Return repro.yaml's text. Variables with secrets are left out, so the engine inherits them from the shell."""
    left_out: list[str] = []

    def without_secrets(setup: dict[str, Any]) -> dict[str, Any]:
        secret = [name for name, value in setup.get("env", {}).items() if is_secret(name, value, redact)]
        left_out.extend(secret)
        env = {name: value for name, value in setup.get("env", {}).items() if name not in secret}
        return {key: value for key, value in (setup | {"env": env}).items() if value}

    engines = {name: without_secrets(setup) for name, setup in keys["engines"].items()}
    public = keys | {"engines": engines, "reference": without_secrets(keys["reference"])}
    notes = [f"# Left out, as it may be a secret. Set it in your shell: {name!a}\n" for name in left_out]
    if redact(public) != public:
        notes.append("# Secrets are redacted below. Put their values back before you run this.\n")
    return "".join(notes) + yaml.dump(
        redact(public), Dumper=Dumper, sort_keys=False, default_flow_style=None, width=110
    )


def is_secret(name: str, value: str, redact: Callable[[Any], Any]) -> bool:
    """Return whether a variable of `env` holds a secret."""
    return bool(redact({name: value}) != {name: value})


def _setup(setup: Setup) -> dict[str, Any]:
    keys = setup.model_dump(mode="json", exclude_defaults=True, exclude={"name"})
    return keys | ({"command": f"{setup.engine} serve"} if setup.command else {})  # its options have become `args`
