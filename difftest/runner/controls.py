"""Find the crashes that come from the arguments or from an input, and so say nothing against the engine."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import replace

from difftest.case import Case
from difftest.case.parallel import without_sizes
from difftest.runner.drafters import without_speculation
from difftest.runner.started_engine import StartedEngine
from difftest.trace.capture import Capture, Crash, Launch
from difftest.trace.parallel import Parallel

Start = Callable[[Launch, str], AbstractContextManager[StartedEngine]]


def checked(crash: Crash, launch: Launch, capture: Capture, start: Start) -> Crash:
    """Return `crash`, or a crash of the kind "could-not-test" if the engine starts once the arguments are changed.

    A crash in a step, on a tensor or in the model's code stands whatever the arguments are, since they only lead the
    engine to it. An explicit check in the model's code can be a refusal of an argument, though.
    """
    if crash.kind not in ("raised", "killed") or crash.during != "load":
        return crash
    # Another loader is tested on purpose. Once it has a model to load, its failures are findings.
    if crash.tensor or (crash.module and not crash.deliberate) or ("load_format" in launch.args and capture.loaded()):
        return crash

    def starts(changed: Launch, name: str) -> bool:
        with start(replace(changed, default_loader_root=None), name) as engine:
            return engine.crash is None

    one_rank = replace(launch, parallel=Parallel(), args=without_sizes(launch.args))
    if crash.deliberate and launch.parallel.ranks > 1 and starts(one_rank, "one-rank"):
        reason = f"The engine starts as one rank, and refuses this model and setup with {launch.parallel.in_words()}."
    elif launch.speculation and starts(without_speculation(launch), "without-speculation"):
        reason = (
            f'The engine starts this setup without speculative decoding, and not with "{launch.speculation.method}".'
        )
    elif launch.args and starts(replace(launch, args={}), "without-args"):
        names = ", ".join(f'"{name}"' for name in launch.args)
        reason = f"The engine starts here without the setup's args ({names}), and not with them. Change or remove them."
    elif crash.deliberate and launch.adapters and starts(replace(launch, args={}, adapters=[]), "without-adapters"):
        reason = "The engine starts without the LoRA adapters, and refuses them."
    elif starts(replace(launch, served=True), "defaults"):
        reason = "The engine starts with its defaults, and not with the arguments and hooks that difftest adds."
    else:
        return crash
    return replace(crash, kind="could-not-test", exception=f"{reason} {crash.exception}")


def refused_input(crash: Crash, case: Case, launch: Launch) -> Crash:
    """Return `crash`, or a crash of the kind "could-not-test" if the engine rejected a request as invalid.

    The default inputs are valid for an engine without `args`, so there a rejection stands.
    """
    checks_input = crash.during == "processor" and crash.deliberate and crash.exception_type == "ValueError"
    if crash.module or not (crash.cause == "invalid-request" or checks_input) or not (case.inputs or launch.args):
        return crash
    what = f'input "{crash.input}"' if crash.during == "processor" and crash.input else "a request"
    reason = f"The engine rejects {what} as invalid. Change the input, or the setup's args."
    return replace(crash, kind="could-not-test", exception=f"{reason} {crash.exception}")
