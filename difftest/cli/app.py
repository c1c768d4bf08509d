"""The Typer app, with every command registered."""

from typing import Annotated

import typer

from difftest import __version__
from difftest.cli import bisect, cache, engines, gate, init, run
from difftest.cli.checkpoint import check, tiny
from difftest.cli.doctor import doctor
from difftest.cli.exits import Commands
from difftest.cli.hunt import hunt
from difftest.cli.traces import capture, compare

app = typer.Typer(
    cls=Commands,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    no_args_is_help=True,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _print_version(asked: bool) -> None:
    if asked:
        typer.echo(f"difftest {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version and exit.")
    ] = False,
) -> None:
    """Load one checkpoint into transformers, vLLM and SGLang, and name the first divergence."""


app.command(cls=run.RunCommand)(run.run)
for command in (bisect.bisect, gate.gate, hunt, capture, compare, check, tiny, init.init, doctor):
    app.command()(command)
app.add_typer(engines.app, name="engines")
app.add_typer(cache.app, name="cache")
