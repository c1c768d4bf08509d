"""`difftest hunt`."""

import re
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from difftest.cli.flags import Out, option
from difftest.errors import BadUsage, ExitCode

if TYPE_CHECKING:
    from difftest.case import Setup

_SECONDS = {"h": 3600, "m": 60, "s": 1}


def seconds_of(budget: str) -> float:
    """Convert a duration such as ``90s``, ``30m`` or ``1h30m``."""
    text, part = "".join(budget.lower().split()), r"(\d{1,9}(?:\.\d+)?)(h|m|s)(?:in|ec|r)?"
    seconds = sum(float(count) * _SECONDS[unit] for count, unit in re.findall(part, text, re.ASCII))
    if not re.fullmatch(f"({part})+", text, re.ASCII) or not seconds:
        raise BadUsage(f'--budget: expected a time with its unit, such as 90s, 30m or 2h, found "{budget}".')
    return seconds


def _setups(engines: list[str], *, anywhere: bool) -> "list[Setup]":
    from difftest import environments
    from difftest.case import Setup
    from difftest.case.place import Place
    from difftest.case.setups import read_engines
    from difftest.registry import DEFAULT_ENGINES

    if not engines:
        setups = [Setup(name=name, engine=name) for name in DEFAULT_ENGINES]
        return [setup for setup in setups if anywhere or environments.available(setup)] or setups
    setups = list(read_engines(",".join(engines), Place("--engines"), {}))
    if len({setup.engine for setup in setups} - {"hf"}) < len(setups):
        raise BadUsage("--engines: name each engine once, and leave out transformers, which is the reference.")
    return setups


def hunt(
    ledger: Annotated[Path, option("--ledger", "FILE", "The ledger to resume from and to write.")],
    types: Annotated[
        list[str] | None, typer.Argument(metavar="[TYPE]...", help="Model types, such as llama. Default: all.")
    ] = None,
    engines: Annotated[
        list[str] | None, option("--engines", "NAME,...", "Default: whichever of vllm and sglang are available.")
    ] = None,
    budget: Annotated[str, option("--budget", "TIME", "When to stop, such as 90s or 2h. Default: 30m.")] = "30m",
    seed: Annotated[int, option("--seed", "N", "Seed for the tokens and the pairs of variations. Default: 0.")] = 0,
    shard: Annotated[str | None, option("--shard", "I/N", "Hunt only in the I-th of N parts of the types.")] = None,
    ray: Annotated[str | None, option("--ray", "ADDRESS", "Run on a Ray cluster: HOST:PORT, or auto.")] = None,
    merge: Annotated[
        list[Path] | None, option("--merge", "FILE", "Add another ledger to this one, and do not hunt. Repeatable.")
    ] = None,
    out: Out = None,
    install: Annotated[bool, typer.Option("--install", help="Install missing engines without asking.")] = False,
) -> None:
    """Search every architecture for bugs, on a CPU, and keep them in a ledger.

    Exit codes: 0 nothing new, 1 a finding was added, 2 bad usage, 3 nothing could be tested.
    """
    from difftest.case.text_file import shown
    from difftest.cli.console import Console
    from difftest.cluster import usable_address
    from difftest.hunt import page, summary
    from difftest.hunt.book import Book
    from difftest.hunt.schedule import Hunt, HuntOptions
    from difftest.report import shards
    from difftest.report.folder import locked_folder, write_text
    from difftest.report.secrets import Secrets

    if merge and (types or engines or shard or ray):
        raise BadUsage("--merge only combines ledgers. Remove the types, --engines, --shard and --ray.")
    options = HuntOptions(
        types=[name for given in types or () for name in map(str.strip, given.split(",")) if name],
        setups=_setups(engines or [], anywhere=ray is not None),
        seconds=seconds_of(budget),
        seed=seed,
        shard=(1, 1) if shard is None else shards.parse(shard, "--shard"),
        ray=None if ray is None else usable_address(ray),
        install=install,
    )
    book = Book(ledger)
    with locked_folder(out, Path.cwd()) as folder, Console(Secrets([])) as console:
        for other in merge or ():
            book.merge(other)
        search = Hunt(book, options, folder, console)
        try:
            if not merge:
                search.run()
        finally:  # after Ctrl-C too, since the next hunt will not call these findings new
            rows = (
                [row for row in book.ledger.architectures if row.verdict != "skipped"] if merge else search.current_rows
            )
            if merge or search.has_begun:
                for line in summary.report(book, rows, len(rows if merge else search.pairs), options.types):
                    console.say(line)
                console.say(f"Page: {shown(write_text(folder / page.FILE_NAME, page.page(book.ledger)))}")
    tested = merge or any(row.is_judged for row in rows) or search.is_empty_shard
    raise typer.Exit(int(ExitCode.DIVERGED if book.new else ExitCode.OK if tested else ExitCode.COULD_NOT_TEST))
