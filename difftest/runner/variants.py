"""Split a case by the model that each setup really runs, since only setups of one model can share a reference."""

from __future__ import annotations

import json
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace

from difftest.case import Case, Setup
from difftest.case.case_file import read_plain
from difftest.case.lora import with_adapters
from difftest.case.place import Place
from difftest.errors import BadUsage, CouldNotTest
from difftest.findings import CaseResult
from difftest.registry import DEFAULT_ENGINES
from difftest.runner import commands
from difftest.runner.model_arguments import ModelArguments
from difftest.runner.reference_client import transformers_for
from difftest.runner.resources import Resources, describe_error

_MAX_VALUE = 80
_FROM_OUTSIDE = (
    "a url shows only its prompts' tokens and its log-probabilities. Weights, layers, caches, sampling and parsers "
    'were not compared. "command" covers those.'
)


@dataclass
class Variant:
    """Some setups of a case, with their commands parsed, and the case and dtype that their reference follows."""

    case: Case
    dtype: str | None
    names: list[str] | None = None
    """The setups to run, or None for all."""
    notes: list[str] = field(default_factory=list)
    failure: str | None = None
    """Why its only setup cannot run."""
    error: BadUsage | None = None


def split(
    resources: Resources,
    case: Case,
    dtype: str | None,
    only: str | None = None,
    can_start: Callable[[Setup], bool] = lambda setup: True,
) -> list[Variant]:
    """Return the variants. Setups that change nothing keep the same `case` object, and so a loaded reference."""
    plain, found = Variant(case, dtype, []), list[Variant]()
    chosen = [setup for setup in case.engines or () if only in (None, setup.name)]
    if not chosen:
        return [Variant(case, dtype, None if only is None else [only])]
    unread = [setup for setup in chosen if setup.command and setup.command.server_only is None]
    readable = [*filter(can_start, unread)]
    for setup in (transformers_for(case), *readable) if readable else ():
        with suppress(CouldNotTest, OSError):  # reported with the setup that needs it
            resources.warm_up(setup)
    for setup in chosen:
        blocked = setup in unread and setup not in readable
        new = Variant(case, dtype) if blocked else _variant(resources, case, dtype, setup)
        unchanged = new.case == case and new.dtype == dtype and not (new.failure or new.error)
        same = [plain] if unchanged else [variant for variant in found if _alike(variant, new)]
        for variant in same:
            variant.names, variant.notes = [*(variant.names or ()), setup.name], variant.notes + new.notes
            if variant is not plain:
                engines = (*variant.case.candidates, *new.case.candidates)
                variant.case = variant.case.model_copy(update={"engines": engines})
        found += [] if same else [new]
    return [plain, *found] if plain.names else found


def only_one(resources: Resources, case: Case, dtype: str | None) -> Variant:
    """Return the single variant of a case whose setups must share a reference, as in a search."""
    variants = split(resources, case, dtype)
    for variant in variants:
        if variant.error or variant.failure:
            raise variant.error or CouldNotTest(variant.failure)
    if len(variants) > 1:
        notes = " ".join(note for variant in variants for note in variant.notes)
        raise BadUsage(f"These setups run different models, so they cannot be searched against one reference. {notes}")
    return variants[0]


def merged(case: Case, parts: Sequence[CaseResult]) -> CaseResult:
    """Return one result for a case's variants, with the setups in the case's order."""
    if len(parts) == 1:
        return parts[0]
    order = [setup.name for setup in case.candidates]
    engines = sorted((engine for part in parts for engine in part.engines), key=lambda engine: order.index(engine.name))
    fullest = max(parts, key=lambda part: (part.reference is not None, part.dtype is not None))
    return replace(fullest, engines=engines, notes=[*dict.fromkeys(note for part in parts for note in part.notes)])


def _alike(one: Variant, other: Variant) -> bool:
    if one.failure or one.error or other.failure or other.error or one.dtype != other.dtype:
        return False
    cases = [variant.case.model_copy(update={"engines": None}) for variant in (one, other)]
    return cases[0] == cases[1] and ModelArguments.shared(one.case) == ModelArguments.shared(other.case)


def _variant(resources: Resources, case: Case, dtype: str | None, setup: Setup) -> Variant:
    variant = Variant(case, dtype, [setup.name])
    try:
        if setup.url:
            variant.notes.append(f"{setup.name}: {_FROM_OUTSIDE}")
        elif setup.engine in DEFAULT_ENGINES:
            _apply(variant, commands.parsed(resources, setup, case.run_id(dtype)))
    except BadUsage as error:
        variant.error = error
    except (CouldNotTest, OSError) as error:
        variant.failure = describe_error(error)
    return variant


def _apply(variant: Variant, setup: Setup) -> None:
    """Make the variant's case and dtype those that the setup's arguments ask for, and note what was done."""
    case, given = variant.case, ModelArguments.of(setup).given
    if not (given or setup.command or "dtype" in setup.args):
        return
    args, left_out, update = dict(setup.args), commands.overridden_in_words(setup), dict[str, object]()
    if "dtype" in args:
        (asked,) = read_plain({"dtype": str(args["dtype"])}, Place(f"the args of {setup.name}"))["dtypes"]
        # `args` override the case. A pasted line does not, so that a case can test it in float32.
        if len(case.dtypes) == 1 and asked and not (setup.command and variant.dtype not in (None, asked)):
            variant.dtype, given = asked, {"dtype": asked} | given
        else:
            del args["dtype"]
            left_out += [f"dtype: the case asks for {variant.dtype}"] if variant.dtype not in (None, asked) else []
    if setup.command:
        update |= {"trust_remote_code": True} if args.get("trust_remote_code") else {}
        if setup.command.model not in (None, case.model, *(adapter.path for adapter in case.lora)):
            left_out.append(f"the model: the case names {case.model_name}")
        elif revision := args.get("revision"):
            update["revision"] = case.revision or revision
        if (revision := args.pop("revision", None)) not in (None, update.get("revision")):
            left_out.append(f"revision: the case's checkpoint is not at {revision}")
    variant.case = with_adapters(
        case.model_copy(update=update | {"engines": (setup.model_copy(update={"args": args}),)})
    )
    if given:
        values = ((name, json.dumps(value, ensure_ascii=False)) for name, value in given.items())
        listed = ", ".join(f"{name}={text[:_MAX_VALUE]}{'...' * (len(text) > _MAX_VALUE)}" for name, text in values)
        variant.notes.append(f"{setup.name}: applied to the reference too: {listed}.")
    if left_out:
        variant.notes.append("\n  ".join([f"{setup.name}: difftest overrode, and so did not test:", *left_out]))
