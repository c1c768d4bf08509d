"""The loop of `difftest run --watch`."""

import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NoReturn

from difftest.case.text_file import shown
from difftest.cli.console import Console
from difftest.errors import DifftestError
from difftest.findings import CaseResult
from difftest.report.secrets import Secrets
from difftest.suite import Suite
from difftest.watch import Watch


def run_forever(
    watch: Watch, load: Callable[[Path | None], Suite], out: Path | None, console_for: Callable[[Secrets], Console]
) -> NoReturn:
    """Run the suite that `load` returns for a report folder, and again after each change, until a signal arrives."""
    secrets: Secrets | None = None
    while True:
        started = time.monotonic()
        try:
            with watch.reading_cases():
                suite = load(out)
        except DifftestError as error:
            if secrets is None:
                raise
            console_for(secrets).error(error)  # a case may be broken halfway through an edit
        else:
            with suite.writer as writer, console_for(writer.secrets) as console:
                out, secrets = writer.folder, writer.secrets
                watch.on_quick_match = partial(_say_quick_match, console)
                try:
                    suite.run(console, watch)
                finally:
                    if watch.interrupted:
                        writer.write()
                    else:
                        console.finish(writer)
        console, interrupted = console_for(secrets), watch.interrupted
        if not interrupted:
            for path in watch.unwatched:
                console.log(f"{shown(Path(path))} changes during every run, so it is not watched.")
            console.log(f"Took {time.monotonic() - started:.1f} s. Watching for changes; Ctrl-C stops.")
        changed = watch.wait()
        names = shown(Path(changed[0])) if changed else "A file"
        names += f" and {len(changed) - 1} more" if changed[1:] else ""
        console.log(f"{names} changed{' during the run, so its result is dropped' * interrupted}. Running again.")


def _say_quick_match(console: Console, result: CaseResult) -> None:
    console.log(f"{result.id}: a match at quick effort. Running the rest of the workload.")
