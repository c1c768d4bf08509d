"""Arguments and variables that difftest sets only to avoid a problem. The result of a run names each one."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from difftest.checkpoint.folder import INDEX, SINGLE
from difftest.errors import CouldNotTest
from difftest.findings import Gap, Stage
from difftest.trace.capture import Launch, Workarounds

NEVER_SECONDS = 7 * 24 * 3600
"""A time limit that turns an engine's own watchdog off, in effect."""

_applied = Workarounds()


@dataclass(frozen=True)
class Workaround:
    reason: str
    """Why it is needed, as a sentence."""
    arguments: dict[str, Any] = field(default_factory=dict)
    variables: dict[str, str] = field(default_factory=dict)
    untested: Stage | None = None
    """The stage of which it leaves a part untested. It is then reported as a gap instead of a note."""


def apply(workarounds: Iterable[Workaround], launch: Launch) -> dict[str, Any]:
    """Set the workarounds' variables and return their arguments. What the case or the user has set is left alone."""
    chosen: dict[str, Any] = {}
    for workaround in workarounds:
        arguments = {name: value for name, value in workaround.arguments.items() if name not in launch.args}
        variables = {name: value for name, value in workaround.variables.items() if name not in os.environ}
        chosen |= arguments
        os.environ.update(variables)
        if settings := " and ".join(f"{name}={value}" for name, value in (arguments | variables).items()):
            run = " for the server" if launch.server is not None else " for the served run" if launch.served else ""
            report(f"difftest set {settings}{run}. {workaround.reason}", workaround.untested)
    return chosen


def report(text: str, untested: Stage | None = None) -> None:
    """Add a note to the run's result, or a gap if a part of the stage `untested` was left out."""
    if untested is None:
        _applied.notes.append(text)
    else:
        _applied.gaps.append(Gap(stage=untested, reason=text))


def take_reported() -> Workarounds:
    """Return what was reported in this process since the last call."""
    taken = Workarounds(notes=_applied.notes, gaps=_applied.gaps)
    _applied.notes, _applied.gaps = [], []
    return taken


def has_both_formats(launch: Launch) -> bool:
    """Return whether the checkpoint has files of Mistral's own format beside those of transformers."""
    folder = Path(launch.model)
    has_mistral = any(_consolidated(folder)) or (folder / "params.json").exists()
    return has_mistral and any((folder / name).exists() for name in (SINGLE, INDEX))


def model_folder(launch: Launch) -> str:
    """Return the folder that the engine loads: the checkpoint, or links to it without Mistral's own weights.

    vLLM prefers those weights, whose tensors have other names than the reference's. No argument keeps it from them in
    every folder: without an index, `load_format: safetensors` reads both sets.
    """
    if not has_both_formats(launch):
        return launch.model
    if launch.args.get("load_format") == "mistral":
        raise CouldNotTest(
            'difftest cannot judge weights in Mistral\'s own format. Remove "load_format" and "config_format" from the '
            "args to test the folder's files for transformers."
        )
    reason = "The checkpoint is also stored in Mistral's own format. Only its files for transformers were tested."
    report(reason, Stage.WEIGHTS)
    folder = Path(launch.model).absolute()
    if not (hidden := set(_consolidated(folder))):
        return launch.model
    (links := Path(tempfile.mkdtemp(), folder.name)).mkdir()
    for path in set(folder.iterdir()) - hidden:
        (links / path.name).symlink_to(path)
    return str(links)


def _consolidated(folder: Path) -> Iterator[Path]:
    return folder.glob("consolidated*.safetensors*")
