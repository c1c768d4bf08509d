"""Find or build the checkpoint of a case's `reload`, and refuse what cannot be judged together with it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from difftest.case import Case, Setup, Tiny
from difftest.case.model import Seeded
from difftest.case.speculation import speculation_of
from difftest.errors import CouldNotTest
from difftest.runner.options import RunOptions
from difftest.trace.plan import Plan

JOBS = "difftest.reference.reload"

Call = Callable[..., Any]
"""A function that runs a job in the reference's interpreter."""


@dataclass
class Checkpoints:
    """The two checkpoints of a live update."""

    first: Path
    updated: Path
    """The second's weights with the first's other files, which is what an engine serves after the update."""
    tensors: int = 0
    equal: list[str] = field(default_factory=list)

    @classmethod
    def prepare(
        cls, case: Case, first: Path, on_disk: Callable[[str | Tiny, str], Path], call: Call, scratch: Path
    ) -> Checkpoints:
        """Build the second checkpoint if it is a seeded one. Raise `CouldNotTest` if it does not fit the first."""
        assert case.reload is not None
        if isinstance(given := case.reload, Seeded):
            source = on_disk(Tiny(tiny=given.tiny, config=given.config), "reload") if given.tiny else first
            call(f"{JOBS}:write_seeded", source=source, seed=given.seed, out=(second := scratch / "seeded"))
        else:
            second = on_disk(given, "reload")
        out = scratch / "updated" / first.name  # engines choose some code by the folder's name
        call(f"{JOBS}:write_updated", first=first, second=second, out=out, trust_remote_code=case.trust_remote_code)
        return cls(first, out)

    def compare(self, plan: Plan, call: Call) -> None:
        """Find the tensors that the update leaves as they are. Raise `CouldNotTest` if that is all of them."""
        if plan.reference is None:
            raise CouldNotTest(f'"reload" needs transformers as the reference. {plan.no_reference}')
        if plan.task != "generate":
            raise _refusal(f'the task "{plan.task}"', 'Remove "reload".')
        if plan.adapters:
            raise _refusal("LoRA adapters", "Give the base model, or merge the adapter.")
        unused = set() if plan.modalities else set(plan.tower_tensors)
        names = [name for name in plan.parameters if name not in unused]
        self.equal = call(f"{JOBS}:equal_tensors", first=self.first, second=self.updated, names=names, dtype=plan.dtype)
        self.tensors = len(names)
        if len(self.equal) == len(names):
            raise CouldNotTest(
                f'"model" and "reload" have the same weights in {plan.dtype}, so an update that does nothing would '
                'pass. Give a checkpoint that differs, or "reload: {seed: 1}".'
            )


def refuse_case(case: Case) -> None:
    """Raise `CouldNotTest` if another key of a case with `reload` asks for what a live update is not judged with."""
    if case.lora:
        raise _refusal("LoRA adapters", 'Remove "lora".')
    if case.reference.engine != "hf":
        raise _refusal(f"{case.reference.engine} as the reference", 'Remove "reference".')
    if case.reference.model:
        raise _refusal("another model as the reference", 'Remove "model" from "reference".')


def refuse_setup(case: Case, setup: Setup, options: RunOptions) -> None:
    """Raise `CouldNotTest` if the case has `reload`, and this setup or option is not judged with it."""
    if case.reload is None:
        return
    if setup.command or setup.url:
        raise _refusal("a server", f'Give {setup.name} "args" in place of "{"url" if setup.url else "command"}".')
    if speculation_of(case, setup):
        raise _refusal("speculative decoding", f'Remove "speculative", and its arguments from {setup.name}.')
    if setup.args.get("load_format", "auto") != "auto":
        raise _refusal("another loader", f'Remove "load_format" from the args of {setup.name}.')
    if options.served:
        raise _refusal("--served", "Remove the flag.")


def _refusal(what: str, fix: str) -> CouldNotTest:
    return CouldNotTest(f'difftest cannot judge "reload" together with {what}. {fix}')
