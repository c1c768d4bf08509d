"""The output stage under speculative decoding: the requests that test the verifier, and the acceptance rate."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import cycle, islice, pairwise
from typing import Any

from difftest.findings import Code
from difftest.trace.plan import CONTEXT_MARGIN, Plan
from difftest.trace.sampling import (
    Completion,
    Level,
    OutputPlan,
    OutputRequest,
    Outputs,
    Reply,
    SampledRow,
    Sampling,
    Steering,
    WrongOutput,
)
from difftest.trace.speculation import Acceptance

_FREE_TOKENS = {"quick": 8, "standard": 12, "deep": 64}
_FREE_PROMPTS, _LONGEST_PROMPT = 3, 256
_FLAT_TOKENS, _DRAWS = 400, 4
"""Drawing one given token out of so many, this many times, is beyond `frequencies.EVIDENCE`."""


def requests(plan: Plan, ordinary: Sequence[int], tokens: int, context: int, first_round: int) -> list[OutputRequest]:
    """Return the requests for an engine that drafts up to `tokens` tokens. They are sent at every effort."""
    rounds = [[*_steered(ordinary, tokens)], [*_free(plan, context)]]
    if plan.effort == "deep":
        rounds.append([_even_odds(ordinary)])
    found = [replace(request, round=first_round + n) for n, batch in enumerate(rounds) for request in batch]
    return [request for request in found if len(request.ids) + request.sampling.max_tokens + CONTEXT_MARGIN <= context]


def _request(name: str, ids: list[int], steps: list[list[Level]], drafts: list[int], **given: Any) -> OutputRequest:
    sampling = Sampling(**{"temperature": 0.0, "max_tokens": len(steps), **given})
    steering = Steering(steps=steps)
    return OutputRequest(name=name, ids=ids, sampling=sampling, steering=steering, drafts=drafts, effort="quick")


def _levels(tokens: Sequence[int], *logits: float) -> list[Level]:
    return [Level(tokens=[token], logit=logit) for token, logit in zip(tokens, logits, strict=False)]


def _steered(ordinary: Sequence[int], tokens: int) -> Iterator[OutputRequest]:
    words = list(ordinary[-12:])
    prompt, rival = words[:3], words[-1]
    script = list(islice(cycle(words[:-1]), 2 * tokens + 4))
    # The wrong draft is a close second, so that a verifier with a loose test takes it.
    steps = [_levels([token, rival], 2.0, 1.9) for token in script]

    def wrong_at(*places: int) -> list[int]:
        return [rival if step in places else token for step, token in enumerate(script)]

    # Token 0 comes from the prompt's step, so the first verify step has drafts 1 to `tokens`.
    yield _request("wrong first draft", prompt, steps[: tokens + 5], wrong_at(1, 3), logprobs=1)
    yield _request("wrong last draft", prompt, steps[: 2 * tokens + 3], wrong_at(tokens, 2 * tokens + 2))
    yield _request("stop token among drafts", prompt, steps[:5], script, stop_token_ids=[script[2]])
    yield _request("max_tokens among drafts", prompt, steps[:2], script)
    sampled = {"temperature": 1.0, "max_tokens": 6, "top_k": 2}
    yield _request("filtered draft", prompt, [_levels(words, 0.0, -0.1, -0.2)], [words[2]], **sampled)
    yield from _sampled(prompt, ordinary, tokens)


def _sampled(prompt: list[int], ordinary: Sequence[int], tokens: int) -> Iterator[OutputRequest]:
    """Yield requests in which a wrong verifier keeps drawing an improbable token, which is always the draft.

    A token that such a verifier would draw rightly is made certain, since a right draw counts in its favour.
    """
    draft, *others = ordinary[-_FLAT_TOKENS:]
    sure, unlikely = _levels([draft], 0.0), _levels([others[0], draft], 0.0, math.log(1e-3))
    flat = [Level(tokens=[draft], logit=0.01), Level(tokens=others, logit=0.0)]
    for name, steps in {
        "unlikely draft": [*[unlikely] * tokens, sure] * math.ceil(_DRAWS / tokens),
        "sampled drafts": [flat] * _DRAWS,
        "sampled token after drafts": [*[sure] * tokens, flat] * _DRAWS,
    }.items():
        yield _request(name, prompt, [sure, *steps, sure], [draft], temperature=1.0)


def _even_odds(ordinary: Sequence[int]) -> OutputRequest:
    """Return a request that shows whether a rejected draft can be drawn again, which makes it too frequent."""
    words, given = list(ordinary[-3:]), {"temperature": 1.0, "n": 16, "max_tokens": 24}
    return replace(_request("even draft", words, [_levels(words, 0.0, -0.01)], words[:1], **given), effort="deep")


def _free(plan: Plan, context: int) -> Iterator[OutputRequest]:
    """Yield greedy requests on the case's inputs, for which the engine's own drafts are verified."""
    inputs = sorted((p for p in plan.inputs if not p.media and p.decode_ids), key=lambda planned: planned.derived)
    length = _FREE_TOKENS[plan.effort]
    prompts = {tuple(p.ids[: max(1, min(_LONGEST_PROMPT, context - length - CONTEXT_MARGIN))]): p.name for p in inputs}
    for ids, name in [*prompts.items()][:_FREE_PROMPTS]:
        sampling = Sampling(temperature=0.0, max_tokens=length, ignore_eos=True)
        yield OutputRequest(name=f"{name} (drafted)", ids=list(ids), sampling=sampling, drafts=[], effort="quick")


def on_path(row: SampledRow, ids: Sequence[int]) -> bool:
    """Return whether the drafts that lead to `row` are the tokens of `ids`, which has the prompt and the reply."""
    end = row.start + len(row.ids)
    return not row.drafts or row.ids[-row.drafts :] == ids[end - row.drafts : end]


def add_findings(
    outputs: Outputs, plan: OutputPlan, replies: Mapping[str, Reply], rows: Mapping[str, list[SampledRow]]
) -> None:
    """Count the verify steps, measure the acceptance rate, and report a request that went on from a wrong draft.

    `rows` has every row of each sample, those of rejected drafts included.
    """
    acceptance = Acceptance()
    for request in plan.requests:
        for completion in replies[request.name].completions if request.name in replies else ():
            steps, ids = _steps(rows.get(completion.id, [])), [*request.ids, *completion.tokens]
            outputs.verify_steps += sum(len(step) > 1 for step in steps)
            for step, following in pairwise([*steps, None]):
                if step is None or len(step) == 1:
                    continue
                start, right = step[0].start, max(row.drafts for row in step if on_path(row, ids))
                taken = following[0].start - start - 1 if following and following[0].start > start else right
                if taken > right and start + right + 1 < len(ids):
                    outputs.wrong.append(_wrong_draft(request, completion, step, start + right + 1 - len(request.ids)))
                    break
                if request.drafts == [] and (offered := min(max(r.drafts for r in step), len(ids) - start - 1)) > 0:
                    acceptance.steps += 1
                    acceptance.drafted += offered
                    acceptance.accepted += min(taken, offered)
    outputs.acceptance = acceptance if acceptance.steps else None


def _steps(rows: list[SampledRow]) -> list[list[SampledRow]]:
    steps: list[list[SampledRow]] = []
    for row in rows:
        if not row.drafts:
            steps.append([])
        steps[-1].append(row)
    return steps


def _wrong_draft(request: OutputRequest, completion: Completion, step: list[SampledRow], token: int) -> WrongOutput:
    end = len(request.ids) + token + 1
    drafts = [row.ids[-1] for row in step if row.start + len(row.ids) == end]
    message = (
        f"The verifier accepted a wrong draft: the model went on from {' or '.join(map(str, drafts)) or 'no draft'}, "
        f"and the reply has token {completion.tokens[token]} there. This is output token {token}.\n"
        f'Request "{request.name}".'
    )
    return WrongOutput(code=Code.FED_TOKEN, request=request.name, effort=request.effort, message=message)
