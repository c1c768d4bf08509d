"""Have the engine's own parser turn a setup's `command` into ordinary `args`."""

from __future__ import annotations

from typing import Any

from difftest.case import Setup
from difftest.case.command import overridden
from difftest.engines.command import PLACEHOLDER
from difftest.errors import BadUsage, CouldNotTest
from difftest.runner.model_arguments import template_text
from difftest.runner.process.session import JobFailed
from difftest.runner.resources import Resources

_BUILT_IN = "the reference cannot render a template that is built into the engine"


def parsed(resources: Resources, setup: Setup, run: str) -> Setup:
    """Return `setup` with its command's options under its own `args`. Raise `BadUsage` if the engine refuses them."""
    command = setup.command
    if command is None or command.server_only is not None:
        return setup
    resources.progress(f"{run}: {setup.name}: reading the command")
    log = resources.log(run, f"{setup.name}=command")
    try:
        with resources.session(setup, log) as session:
            job = f"difftest.engines.{setup.engine}.server:parse"
            found = session.call(job, words=command.words, config=command.config, names=[*setup.args])
    except JobFailed as failure:
        raise CouldNotTest(f"The command could not be read: {failure.crash.exception} See {log}") from None
    except BadUsage as error:
        raise BadUsage(f"{setup.name}: {error}") from None
    args: dict[str, Any] = found["args"] | setup.args
    if any(args.pop(name, PLACEHOLDER) != PLACEHOLDER for name in ("model", "model_path")):
        raise BadUsage(f'{setup.name}: give the model once, straight after "serve" or as the key "model".')
    reasons = {name: overridden.option(name, value, cpu_route=found["cpu_route"]) for name, value in args.items()}
    if isinstance(template := args.get("chat_template"), str) and template_text(template) is None:
        if template.startswith("/") and not template.endswith(".json"):
            raise BadUsage(f'{setup.name}: there is no chat template "{template}".')
        reasons["chat_template"] = _BUILT_IN
    kept = {name: value for name, value in args.items() if not reasons[name]}
    server_only = [n for n in kept if n in found["server_only"] or overridden.needs_graphs(n, kept[n])]
    left_out = command.overridden | {name: reason for name, reason in reasons.items() if reason}
    update = {"words": (), "config": {}, "overridden": left_out, "server_only": tuple(server_only)}
    return setup.model_copy(update={"args": kept, "command": command.model_copy(update=update)})


def overridden_in_words(setup: Setup) -> list[str]:
    """Return a line for each reason, with the options that are overridden for it."""
    by_reason: dict[str, list[str]] = {}
    for name, reason in setup.command.overridden.items() if setup.command else ():
        by_reason.setdefault(reason, []).append(name)
    return [f"{', '.join(names)}: {reason}" for reason, names in by_reason.items()]
