"""`difftest init`."""

import sys
from pathlib import Path
from typing import Annotated

import typer


def init(
    folder: Annotated[
        Path, typer.Argument(metavar="[FOLDER]", help="Default: the current folder.", show_default=False)
    ] = Path(),
) -> None:
    """Write a first case, its JSON Schema and the pytest settings. Existing cases and settings are kept."""
    from difftest.case.starter import start
    from difftest.report.screen import Screen

    for line in start(folder):
        Screen(sys.stdout).say(line)
