"""`difftest engines`: list, install and remove engine environments."""

from typing import Annotated

import typer

from difftest.cli.flags import say

app = typer.Typer(help="List engine environments, or install or remove the ones that difftest manages.")

Names = Annotated[list[str], typer.Argument(metavar="NAME...", help="An engine, such as vllm or vllm==0.34.0.")]


@app.callback(invoke_without_command=True)
def show(context: typer.Context) -> None:
    from difftest.environments import commands

    if context.invoked_subcommand is None:
        for line in commands.listing():
            say(line)


@app.command()
def install(names: Names) -> None:
    """Install engines into difftest's cache."""
    from difftest.environments import commands

    commands.install_named(names, say)


@app.command()
def remove(names: Names) -> None:
    """Remove environments from difftest's cache. A name without a version removes every version."""
    from difftest.environments import commands

    commands.remove_named(names, say)
