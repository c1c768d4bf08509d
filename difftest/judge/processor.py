"""The processor stage: compare token ids, chat rendering, placeholders and pixels with the reference's."""

from __future__ import annotations

import json
from dataclasses import replace
from functools import partial

from difftest.findings import Code, Finding, Stage
from difftest.judge import activations, rule, sizes, text_diff, video, waveforms
from difftest.judge.evidence import Evidence, Outcome
from difftest.trace.plan import PlannedInput
from difftest.trace.replay import Series

_CONTEXT = 6
_OTHER_FILTER = "The engine resizes with a bicubic filter, and the reference with Lanczos, which torch lacks on a GPU."
_finding = partial(Finding, at_fault="engine", stage=Stage.PROCESSOR, quotes_input=True)


def judge(evidence: Evidence) -> Outcome:
    outcome = Outcome(gaps=list(evidence.processed.gaps))
    video.judge(evidence, outcome)
    for planned in evidence.plan.inputs:
        ids = prompt_as_fed(evidence, planned) if planned.media else evidence.processed.ids.get(planned.name)
        if ids is not None:
            outcome.compared += 1
            if planned.name in evidence.peer_ids:
                planned = replace(planned, ids=evidence.peer_ids[planned.name], file_ids=None)
            if ids != planned.ids:
                outcome.findings.append(_ids_finding(evidence, planned, ids))
    _judge_media(evidence, outcome)
    # The variants of an image input, and its copies on other replicas, add nothing to a finding of the same kind.
    first = {(finding.code, finding.severity): finding for finding in reversed(outcome.findings)}
    variants = {planned.name for planned in evidence.plan.inputs if planned.group or planned.copy_of}
    outcome.findings = [f for f in outcome.findings if f is first[f.code, f.severity] or f.input not in variants]
    ours, theirs = evidence.plan.processor, evidence.processed.setup
    if ours.processor and theirs.processor:
        outcome.compared += 1
        if differences := _differences(evidence):
            outcome.notes.append(" ".join(differences))
    return outcome


def fed_ids(evidence: Evidence, planned: PlannedInput) -> list[int]:
    """Return the ids that the engine's model was fed, with the reference's id in place of each private id (-1)."""
    fed = evidence.replay.fed.get(planned.name, [])
    return [planned.ids[at] if token == -1 and at < len(planned.ids) else token for at, token in enumerate(fed)]


def first_difference(left: list[int], right: list[int]) -> int:
    """Return the first index at which the lists differ, or the shorter length if one is a prefix of the other."""
    shared = min(len(left), len(right))
    return next((at for at in range(shared) if left[at] != right[at]), shared)


def prompt_as_fed(evidence: Evidence, planned: PlannedInput) -> list[int] | None:
    """Return the prompt ids that reached the model, or None if the record is incomplete.

    An image's placeholders are final only at the model, where they may have ids that are private to the engine.
    """
    fed = fed_ids(evidence, planned)
    if not fed:
        return None
    if fed == planned.all_ids[: len(fed)] or fed[: len(planned.all_ids)] == planned.all_ids:
        return planned.ids if len(fed) >= len(planned.ids) else None
    decode = planned.decode_ids or []
    ends = (end for end in range(len(fed), 0, -1) if decode and fed[end : end + len(decode)] == decode)
    # After a longer prompt, the last decode steps are past the planned length and were not recorded.
    cut = (len(fed) - count for count in range(len(decode), 0, -1) if fed[-count:] == decode[:count])
    return fed[: next(ends, None) or next(cut, len(fed))]


def token_text(evidence: Evidence) -> dict[str, str]:
    """Return the text of each token id that either side gave, as far as it is known."""
    decoded = evidence.replay.decoded.values()
    return evidence.plan.token_text | {token: text for item in decoded for token, text in item.tokens.items()}


def _ids_finding(evidence: Evidence, planned: PlannedInput, ids: list[int]) -> Finding:
    at, decoded = first_difference(ids, planned.ids), evidence.replay.decoded.get(planned.name)
    kinds = " and ".join(f"{kind}'s" for kind in planned.media_by_kind)
    what = f"{kinds} placeholders or the text around them" if kinds else "chat" if planned.messages else "prompt"
    what = "decoder's prompt" if evidence.plan.task == "transcribe" else what
    code = Code.PLACEHOLDERS if planned.media else Code.CHAT_IDS if planned.messages else Code.TOKEN_IDS
    finding = _finding(code=code, input=planned.name, position=at, message="", sizes=sizes.of_ids(planned, ids))
    lengths = f"{len(ids)} tokens against the reference's {len(planned.ids)}"
    other_text = decoded is not None and decoded.engine != decoded.reference
    if decoded is not None and other_text:
        lines = [
            f"The engine gives the model different text for the {what}: {lengths}.",
            f'Input "{planned.name}", from position {at} (- the reference, + the engine):',
            *text_diff.diff(decoded.reference, decoded.engine),
        ]
    else:
        theirs, ours = (_tokens(evidence, side[at : at + _CONTEXT]) for side in (ids, planned.ids))
        how = f"splits the {what} into different tokens" if decoded else f"gives different tokens for the {what}"
        lines = [
            f"The engine {how}: {lengths}.",
            f'Input "{planned.name}": from position {at} it has {theirs}, and the reference {ours}.',
        ]
    our_class, their_class = evidence.plan.processor.tokenizer, evidence.processed.setup.tokenizer
    if ids == planned.file_ids:
        lines.append(f"tokenizer.json sides with the engine: transformers' {our_class} departs from that file.")
        finding = replace(finding, severity="warning", at_fault="reference", file="tokenizer.json")
    elif planned.media:
        lines += _differences(evidence)
    elif their_class and their_class != our_class and not other_text:
        lines.append(f"The engine uses {their_class}, and the reference {our_class}.")
    return replace(finding, message="\n".join(lines))


def _tokens(evidence: Evidence, ids: list[int]) -> str:
    """List tokens as their id and, if it is known, their text. Different ids can decode to the same text."""
    known = token_text(evidence)
    quoted = {token: " " + json.dumps(known[str(token)], ensure_ascii=False) for token in ids if str(token) in known}
    return "[" + ", ".join(f"{token}{quoted.get(token, '')}" for token in ids) + "]"


def _judge_media(evidence: Evidence, outcome: Outcome) -> None:
    problems: dict[str, list[str]] = {}
    for mismatch in (mismatch for mismatch in evidence.replay.mismatches if mismatch.side == "media"):
        outcome.compared += 1
        problem = f"The engine's {mismatch.point} has {mismatch.engine}, and the reference's {mismatch.reference}."
        problems.setdefault(mismatch.input, []).append(problem)
    in_tower = [series for series in activations.pixel_inputs(evidence) if series.key not in evidence.misaligned]
    measured = [series for series in evidence.replay.series if series.side == "media" and not video.is_interval(series)]
    unjudged = waveforms.unjudged(evidence)
    for series in (series for series in (*measured, *in_tower) if series.input not in unjudged):
        outcome.compared += 1
        if problem := _media_problem(series, evidence.plan.dtype):
            problems.setdefault(series.input, []).append(problem)
    tower = [i for i in activations.scored(evidence) if activations.in_tower(evidence, i.series)] if problems else []
    if set(evidence.replay.other_filter) - problems.keys():
        outcome.notes.append(f"{_OTHER_FILTER} The difference is within this dtype's rounding.")
    for name, lines in problems.items():
        is_audio = [*evidence.input(name).media_by_kind] == ["audio"]
        lines += [_OTHER_FILTER] * (name in evidence.replay.other_filter)
        # An engine may patchify, reorder or normalise pixels elsewhere, so the vision tower's values decide.
        entry = next((i for i in tower if i.series.input == name and i.series.key not in evidence.misaligned), None)
        if entry is not None and entry.score.first is None and name not in evidence.replay.other_filter:
            what = "audio features" if is_audio else "images"
            outcome.notes.append(f"The engine lays its {what} out in its own way. They agree at {entry.series.point}.")
            continue
        message = "\n".join(
            [f'The engine\'s processor gives a different result for input "{name}".', *lines, *_differences(evidence)]
        )
        outcome.findings.append(
            _finding(code=Code.AUDIO_FEATURES if is_audio else Code.PIXELS, input=name, message=message)
        )


def _media_problem(series: Series, dtype: str) -> str:
    if series.dtype not in rule.EPSILON:  # grids and sizes
        return f"Its {series.point} differs." if any(series.error) else ""
    score = rule.score(series, rule.coarser(rule.coarser(dtype, "float16"), series.dtype))
    what = f"Its {series.point}" if series.side == "media" else f"What reaches {series.point}"
    return "" if score.first is None else f"{what} is {score.size}."


def _differences(evidence: Evidence) -> list[str]:
    """Describe how the two sides' processors differ. This matters only if ids or pixels differ, and often says why."""
    ours, theirs = evidence.plan.processor, evidence.processed.setup
    lines = []
    if theirs.processor and ours.processor != theirs.processor:
        lines.append(f"The engine uses {theirs.processor}, and the reference {ours.processor}.")
    for our, their in ((ours.image_settings, theirs.image_settings), (ours.audio_settings, theirs.audio_settings)):
        for key in sorted(key for key in our.keys() & their.keys() if our[key] != their[key]):
            lines.append(f"Its {key} is {their[key]}, and the reference's {our[key]}.")
    return lines
