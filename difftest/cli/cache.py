"""`difftest cache`: show or clear the stored traces."""

import sys

import typer

from difftest.report.screen import Screen

app = typer.Typer(help="Show or clear the traces that earlier runs stored.")


@app.callback(invoke_without_command=True)
def show(context: typer.Context) -> None:
    if context.invoked_subcommand is None:
        from difftest.runner.store import Store

        store = Store()
        Screen(sys.stdout).say(f"{store.folder}: {_amount(store.sizes())} of at most {store.cap / 1e9:g} GB.")


@app.command()
def clear() -> None:
    """Remove every stored trace. Engine environments are kept."""
    from difftest.runner.store import Store

    store = Store()
    sizes = store.sizes()
    store.clear()
    Screen(sys.stdout).say(f"Removed {_amount(sizes)}.")


def _amount(sizes: list[int]) -> str:
    return f"{len(sizes)} {'trace' if len(sizes) == 1 else 'traces'}, {sum(sizes) / 1e6:.1f} MB"
