"""`difftest check` and `difftest tiny`."""

import json
from pathlib import Path
from typing import Annotated

import typer

from difftest.cli.flags import say
from difftest.errors import BadUsage

Checkpoint = Annotated[str, typer.Argument(metavar="CHECKPOINT", help="A checkpoint folder or a hub id.")]

_MODALITIES = ("text", "image")


def check(
    checkpoint: Checkpoint,
    as_json: Annotated[bool, typer.Option("--json", help="Print the findings as JSON.")] = False,
    reference_model: Annotated[
        str | None, typer.Option(metavar="MODEL", help="The original model to diff against, or an adapter's base.")
    ] = None,
    modalities: Annotated[
        str | None, typer.Option(metavar="LIST", help="'text' accepts a multimodal checkpoint with only its text part.")
    ] = None,
    revision: Annotated[str | None, typer.Option(help="A branch, tag or commit of a hub checkpoint.")] = None,
    trust_remote_code: Annotated[
        bool, typer.Option("--trust-remote-code", help="Run the checkpoint's own code to build its architecture.")
    ] = False,
) -> None:
    """Check that a checkpoint's files agree with each other. Reads no weights."""
    from difftest.checkpoint.check import check as run_check
    from difftest.checkpoint.check.summary import summary
    from difftest.report.json_file import to_json

    result = run_check(
        checkpoint,
        revision=revision,
        modalities=_modalities(modalities),
        reference_model=reference_model,
        trust_remote_code=trust_remote_code,
    )
    if as_json:
        # A CI runner takes "##[" anywhere in a line for a command. The escape leaves the JSON's value unchanged.
        typer.echo(json.dumps(to_json(result), indent=2).replace("##", r"\u0023\u0023"))
    else:
        say(*summary(checkpoint, result))
    raise typer.Exit(result.exit_code)


def tiny(
    checkpoint: Checkpoint,
    out: Annotated[Path, typer.Argument(metavar="OUT", help="A new or empty folder.")],
) -> None:
    """Write a small checkpoint with the same layout and random weights. Reads no weights."""
    from difftest.checkpoint.tiny import shrink

    losses = shrink(checkpoint, out)
    say(f"Wrote {out}: the layout of {checkpoint}, with seeded random weights.", *(f"  {loss}" for loss in losses))


def _modalities(listed: str | None) -> list[str] | None:
    if listed is None:
        return None
    names = [name.strip() for name in listed.split(",")]
    if unknown := [name for name in names if name not in _MODALITIES]:
        raise BadUsage(f'--modalities: unknown modality "{unknown[0]}". Choose from {", ".join(_MODALITIES)}.')
    return names
