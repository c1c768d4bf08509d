"""``issue.md``, a bug report to file upstream.

All text from a case or an engine goes in code spans or blocks, so it cannot inject markup.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace

from difftest import __version__
from difftest.bisect import annotate, wording
from difftest.bisect.answer import Answer
from difftest.bisect.standalone import script
from difftest.bisect.standalone.offer import Offer
from difftest.findings import CRASH_CODES, Finding
from difftest.report import wording as shared
from difftest.report.markdown import code_block, code_span
from difftest.report.screen import escaped

FILE_NAME = "issue.md"
_MAX_PLACES = 6
_MAX_OUTPUT_LINE = 400


@dataclass
class Extras:
    """The parts of the report that need the engine's environment, which a saved capture does not have."""

    machine: dict[str, str] = field(default_factory=dict)
    offer: Offer | None = None


def text(answer: Answer, repro: str | None, extras: Extras) -> str:
    """Return the report. `repro` is the text of repro.yaml."""
    first = answer.result.engines[0].first_divergence
    assert first is not None
    sections = [
        _title(answer, first),
        "## What happens",
        _block([first.message, *_further(answer)]),
        *_to_reproduce(answer, repro, extras.offer),
        "## Environment",
        _block(f"{name}: {value}" for name, value in _environment(answer, extras.machine).items() if value),
    ]
    return "\n\n".join(sections) + "\n"


def finding_to_show(answer: Answer) -> Finding:
    """Return the finding that a script can show: the crash if there was one, or else the first divergence."""
    (engine,) = answer.result.engines
    assert engine.first_divergence is not None
    return next((finding for finding in engine.findings if finding.code in CRASH_CODES), engine.first_divergence)


def _title(answer: Answer, first: Finding) -> str:
    result, (engine,) = answer.result, answer.result.engines
    release = code_span(f"{engine.engine} {engine.version or ''}".strip()) + " (source build)" * bool(engine.source)
    what = "crashes" if first.code in CRASH_CODES else f"differs from {code_span(result.reference or 'the reference')}"
    place = f"at {code_span(first.location)}" if first.location else f"in the {first.stage} stage"
    return f"# {release} {what} {place}, with {code_span(result.model)}"


def _further(answer: Answer) -> Iterator[str]:
    """Yield what the search adds to the first finding's message, which already describes the first fault."""
    details, first = answer.details, answer.result.engines[0].first_divergence
    assert first is not None
    if first.at_fault in shared.AT_FAULT:
        yield shared.AT_FAULT[first.at_fault]
    if (last := finding_to_show(answer)) is not first:
        yield f"It also crashed: {last.message}"
    said = [fault for fault in details.faults[:1] if fault.proof in first.message]
    places = [annotate.place(fault) for fault in details.faults[len(said) :]]
    if places:
        more = f" and {len(places) - _MAX_PLACES} more" if len(places) > _MAX_PLACES else ""
        yield f"{'Also wrong' if said else 'Wrong'}, given the same input: {'; '.join(places[:_MAX_PLACES])}{more}."
    # With several faults, only the last proof says whether they account for the wrong logits together.
    if places and (proof := details.faults[-1].proof) not in first.message:
        yield proof
    yield from wording.conclusions(replace(details, faults=[], shrunk=None, notes=[]))


def _to_reproduce(answer: Answer, repro: str | None, offer: Offer | None) -> Iterator[str]:
    yield "## To reproduce"
    if offer is not None:
        yield from _script(offer)
    if repro is not None:
        how, case = (
            "Save this as `repro.yaml`, and run `difftest run repro.yaml`.",
            _block([repro.rstrip("\n")], "yaml"),
        )
        folded = ("<details><summary>With difftest, layer by layer</summary>", how, case, "</details>")
        yield from folded if offer else (how, case)
    elif shrunk := answer.details.shrunk:
        yield _block([f"token_ids: {shrunk.token_ids}", f"completion_ids: {shrunk.completion_ids}"])
    else:
        yield "This comes from a saved capture. `difftest bisect` on the case itself writes a reproduction."


def _script(offer: Offer) -> Iterator[str]:
    lines = [f"Save this as `{script.FILE_NAME}`. It needs only transformers and the engine."]
    if offer.script.has_model:
        lines.append(f"The checkpoint is the attached folder `{script.MODEL_FOLDER}`.")
    if offer.script.has_plugin:
        lines.append(
            f"It was run without a GPU, through the attached `{script.PLUGIN_FOLDER}`, which replaces the GPU kernels "
            "with PyTorch. On a GPU, leave out `PYTHONPATH`."
        )
    yield " ".join(lines)
    yield _block([offer.script.text.rstrip("\n")], "python")
    yield _block([f"$ {offer.script.command}", *(line[:_MAX_OUTPUT_LINE] for line in offer.output)], "console")


def _environment(answer: Answer, machine: Mapping[str, str]) -> dict[str, str | None]:
    result, (engine,) = answer.result, answer.result.engines
    return {
        engine.engine: ", ".join(filter(None, (engine.version, shared.source_build(engine)))),
        **machine,
        "reference": result.reference,
        "model": result.model,
        "revision": result.revision,
        "dtype": result.dtype,
        "engine arguments": shared.arguments(engine),
        "device": engine.device,
        "attention backend": engine.attention_backend,
        "model class": ", ".join(filter(None, (engine.model_class, engine.model_file))),
        "substituted by difftest": "; ".join(engine.substitutes),
        "difftest": __version__,
    }


def _block(texts: Iterable[str], language: str = "text") -> str:
    return code_block("\n".join(escaped(line) for text in texts for line in text.split("\n")), language)
