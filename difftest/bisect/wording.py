"""Render a search's answer as plain lines, and as ``issue.md``, a bug report to file upstream."""

from __future__ import annotations

from collections.abc import Iterator

from difftest import __version__
from difftest.bisect import annotate
from difftest.bisect.answer import Answer, Details, Releases
from difftest.report.markdown import code_block, code_span
from difftest.report.screen import escaped

FILE_NAME = "issue.md"


def conclusions(details: Details) -> Iterator[str]:
    if found := details.arguments:
        cause = " together with ".join(found.cause) + (" alone" if len(found.cause) == 1 else "")
        yield f'Of {len(found.differences)} differences from "{found.good}", the cause is {cause}.'
    if details.releases:
        yield from _releases(details.releases)
    for number, fault in enumerate((fault for fault in details.faults if not fault.inferred), 1):
        yield f"{number}. {annotate.headline(fault)}"
        yield from (f"   {line}" for line in (*fault.evidence, fault.proof))
    if inferred := [fault for fault in details.faults if fault.inferred]:
        places = ", ".join(dict.fromkeys(fault.within or "" for fault in inferred))
        yield f"The same fault is inferred in other diverging blocks, which were not traced: {places}."
    if shrunk := details.shrunk:
        tokens = len(shrunk.token_ids) + len(shrunk.completion_ids)
        decoded = f", the last {len(shrunk.completion_ids)} in decode" if shrunk.completion_ids else ""
        yield f'Input "{shrunk.input}" shrinks from {shrunk.tokens_before} tokens to {tokens}{decoded}.'
    if details.reproduced is False:
        yield "When the case was run again, the fault did not show. It may be intermittent."
    yield from details.notes


def _releases(found: Releases) -> Iterator[str]:
    if len(found.first_bad) == 1:
        yield f"The first bad release is {found.first_bad[0]}."
    else:
        yield f"The first bad release is one of {', '.join(found.first_bad)}. All but the last could not be tested."
    if refused := [version for version, outcome in found.outcomes.items() if outcome == "refused"]:
        yield f"These releases refused the model or crashed, and count as neither good nor bad: {', '.join(refused)}."


def issue(answer: Answer, repro: str | None) -> str:
    """Return issue.md. All text from a case or an engine goes in code spans or blocks, so it cannot inject markup."""
    result, (engine,) = answer.result, answer.result.engines
    first = engine.first_divergence
    assert first is not None

    def block(lines: list[str], language: str = "text") -> str:
        return code_block("\n".join(escaped(line) for text in lines for line in text.split("\n")), language)

    release = f"{engine.engine} {engine.version or ''}".strip()
    facts = {
        "engine": release,
        "reference": result.reference,
        "model": result.model,
        "revision": result.revision,
        "dtype": result.dtype,
        "device": engine.device,
        "attention backend": engine.attention_backend,
        "model class": ", ".join(filter(None, (engine.model_class, engine.model_file))),
        "substituted by difftest": "; ".join(engine.substitutes),
        "difftest": __version__,
    }
    place = code_span(first.location, limit=None) if first.location else f"the {first.stage} stage"
    title = f"# {code_span(release, limit=None)} on {code_span(result.model, limit=None)}: {engine.verdict} at {place}"
    sections = [title, "## Finding", block([first.message])]
    if narrowed_down := [*conclusions(answer.details)]:
        sections += ["## Narrowed down", block(narrowed_down)]
    sections += ["## Versions", block([f"{name}: {value}" for name, value in facts.items() if value])]
    if repro is not None:
        how = "Save this as `repro.yaml`, and run `difftest run repro.yaml`. It has the engine's arguments."
        sections += ["## To reproduce", how, block([repro.rstrip("\n")], "yaml")]
    elif shrunk := answer.details.shrunk:
        sections += ["## Input", block([f"token_ids: {shrunk.token_ids}", f"completion_ids: {shrunk.completion_ids}"])]
    return "\n\n".join(sections) + "\n"
