"""The parts of reading a launch line and of running a server that the adapters share."""

from __future__ import annotations

import argparse
import contextlib
import io
import os
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NoReturn

from difftest.errors import BadUsage
from difftest.registry import TRACE_VARIABLE
from difftest.trace import records
from difftest.trace.server import SAMPLING, Received

PLACEHOLDER = "the-model"
"""The model's name while a line is parsed. The driver has taken the real one out."""


def given_options(
    engine: str, parser: Any, parse: Callable[[list[str]], Any], words: list[str], config: dict[str, Any]
) -> dict[str, Any]:
    """Return the options that `words` and `config` give, by the engine's names and without any default."""

    def refuse(message: str) -> NoReturn:
        raise BadUsage(f"{engine} refuses the command: {message.rstrip('.')}.")

    parser.error = refuse
    for action in parser._actions:  # argparse has no public list of them
        action.default = argparse.SUPPRESS if action.option_strings else None
    with _config_option(config) as more, contextlib.redirect_stdout(io.StringIO()):
        try:
            return dict(vars(parse([*words, *more])))
        except (ValueError, TypeError, LookupError, AssertionError, SystemExit) as error:
            refuse(str(error) or type(error).__name__)


@contextlib.contextmanager
def _config_option(config: dict[str, Any]) -> Iterator[list[str]]:
    import yaml

    with tempfile.NamedTemporaryFile("w", suffix=".yaml", encoding="utf-8") as file:
        yaml.safe_dump(config, file, sort_keys=False)
        file.flush()
        yield ["--config", file.name] if config else []


def received_file(index: object) -> Path:
    return Path(os.environ[TRACE_VARIABLE], "received", f"{index}.json")


def sampling_of(parameters: Any, seed: int | None) -> dict[str, float]:
    """Return either engine's sampling parameters as numbers. Of `logit_bias`, that is the sum."""
    others = {"seed": seed or 0, "logit_bias": sum((parameters.logit_bias or {}).values())}
    return {name: getattr(parameters, name) for name in SAMPLING} | others


def note_received(index: object, sampling: dict[str, float], adapter: str | None) -> None:
    """Record, in the server's process, what a request has become by the time that it leaves the frontend."""
    with contextlib.suppress(FileNotFoundError):  # a request and its stream may write at the same moment
        records.write(received_file(index), Received(sampling=sampling, adapter=adapter))
