"""Compare an engine's replies with what their requests and the sampler's logits give."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from difftest.findings import Code, Gap, Stage
from difftest.reference.output import ending
from difftest.reference.output.distribution import (
    Distribution,
    distribution,
    log_softmax,
    penalised,
    slack,
    wrong_choice,
    wrong_draw,
)
from difftest.reference.output.frequencies import Tally
from difftest.reference.output.logprobs import wrong_logprobs, wrong_texts
from difftest.trace.sampling import (
    Completion,
    Generated,
    Logprob,
    OutputPlan,
    OutputRequest,
    Outputs,
    Reply,
    SampledRow,
    WrongOutput,
)

Problem = tuple[Code, str]

_OTHER_ROW = 0.25
"""How far a logit may be from its recomputed value, in standard deviations of the row."""

_NO_LOGITS = (
    "difftest could not read the sampler's logits, so some tokens and their log-probabilities were not checked."
)
_NO_OWN_ROW = (
    "The sampler's logits never equal the LM head's output, so difftest could not check that each request gets its own."
)
_NO_TEXT = "There is no tokenizer, so text and stop strings were not checked."
_OTHER_LOGPROBS = "The engine is set to return something other than log-probabilities, so they were not checked."


@dataclass(frozen=True)
class SamplerInput:
    logits: np.ndarray
    """[vocabulary], before the sampler changed them."""
    drawn: np.ndarray | None = None
    """[vocabulary], as its final draw was given them."""
    recomputed: np.ndarray | None = None
    """[vocabulary], from a call of the LM head on this request's last hidden state alone."""

    def is_own_row(self, epsilon: float) -> bool | None:
        """Return whether `logits` are close to `recomputed`, or None if the two cannot be compared."""
        if self.recomputed is None or self.recomputed.shape != self.logits.shape:
            return None
        if not (finite := np.isfinite(self.logits) & np.isfinite(self.recomputed)).any():
            return None
        given, right = self.logits[finite], self.recomputed[finite]
        return bool(np.abs(given - right).max() <= _OTHER_ROW * right.std() + 4 * epsilon * np.abs(right).max())


class SamplerRecord(Protocol):
    """See `recorded.Recorded`."""

    def rows(self, sample: str) -> list[SampledRow]: ...

    def inputs(self, request: OutputRequest, sample: str, token: int) -> Iterator[SamplerInput]: ...

    def prompt(self, sample: str) -> dict[int, np.ndarray]: ...


@dataclass(frozen=True)
class Vocabulary:
    decoders: Sequence[ending.Decode] = ()
    """The ways to decode tokens. A text is right if any one gives it, since transformers can be the wrong side."""
    size: int = 0


class Oracle:
    def __init__(
        self, plan: OutputPlan, generated: Generated, record: SamplerRecord, vocabulary: Vocabulary, epsilon: float
    ) -> None:
        """`epsilon` is that of the model's dtype."""
        self._plan, self._replies, self._rules = plan, generated.replies, generated.rules
        self._record, self._epsilon = record, epsilon
        self._vocabulary = vocabulary if self._rules.has_text else Vocabulary()
        self._ends = {*self._rules.end_tokens, *(plan.end_tokens if self._rules.reads_end_tokens else ())}
        self._own_rows: set[bool | None] = set()
        self._gaps: list[str] = [] if self._vocabulary.decoders else [_NO_TEXT]
        self._gaps += self._rules.gaps

    def compare(self, *, configured: bool = False) -> Outputs:
        """Check every reply. `configured` says that the setup has `args` or `env`, which may rule a request out."""
        outputs, defaults = Outputs(), {request.name for request in self._plan.requests if not request.given}
        excused = [name for name in self._replies if configured or name not in defaults]
        for name in (name for name in excused if self._replies[name].state == "refused"):
            self._gaps.append(f'The engine refused the request "{name}". {self._replies[name].refusal}')
        for request in self._plan.requests:
            reply = self._replies.get(request.name)
            if reply is None or reply.state == "running" or (reply.state == "refused" and request.name in excused):
                continue
            unread = self._gaps.count(_NO_LOGITS)
            outputs.tokens += sum(len(completion.tokens) for completion in reply.completions)
            first: dict[Code, str] = {}
            for code, message in self._check(request, reply):
                first.setdefault(code, message)
            # The gate then sees lost coverage if a new release keeps its sampler's logits from difftest.
            outputs.requests += bool(first) or self._gaps.count(_NO_LOGITS) == unread
            for code, message in first.items():
                text = f"{message}\n{_describe(request)}"
                outputs.wrong.append(WrongOutput(code=code, request=request.name, effort=request.effort, message=text))
        # A model may change every row after its head, and the logits stage judges that.
        if self._own_rows and True not in self._own_rows:
            self._gaps.append(_NO_OWN_ROW)
            outputs.wrong = [wrong for wrong in outputs.wrong if wrong.code != Code.SAMPLER_INPUT]
        if any(reply.state in ("overran", "lost") for reply in self._replies.values()):
            self._gaps.append("A request did not end, so the remaining ones were not checked.")
        outputs.gaps = [Gap(stage=Stage.OUTPUT, reason=reason) for reason in dict.fromkeys(self._gaps)]
        return outputs

    def _check(self, request: OutputRequest, reply: Reply) -> Iterator[Problem]:
        sampling, completions = request.sampling, reply.completions
        if reply.state == "overran":
            yield Code.STOPPING, "Generation does not stop. The request was still running past its max_tokens."
            return
        if reply.state == "refused":
            yield Code.REPLY, f"The engine refuses a valid request: {reply.refusal}"
            return
        if reply.state == "lost":
            yield Code.REPLY, "The engine no longer runs the request, and never returned it as finished."
            return
        indices = [completion.index for completion in completions]
        if (sorted(indices) if request.stream else indices) != [*range(sampling.n)]:
            yield Code.REPLY, f"The reply should have {sampling.n} samples, numbered from 0. It has {indices}."
            return
        if reply.prompt_tokens != len(request.ids):
            yield Code.REPLY, f"The reply counts {reply.prompt_tokens} prompt tokens, and there are {len(request.ids)}."
        tally = Tally()
        sibling: list[int] = []
        for completion in completions:
            if completion.counted not in (None, len(completion.tokens)):
                yield Code.REPLY, f"The reply counts {completion.counted} tokens, and has {len(completion.tokens)}."
            if problem := self._wrong_feed(request, completion):
                yield Code.FED_TOKEN, problem
            yield from self._check_tokens(request, completion, tally, sibling)
            yield from self._check_ending(request, completion)
            sibling = completion.tokens
        if problem := tally.wrong():
            yield Code.DISTRIBUTION, problem
        if problem := self._wrong_twin(request, reply):
            yield Code.SEED, problem
        if problem := self._wrong_prompt_logprobs(request, reply):
            yield Code.PROMPT_LOGPROBS, problem

    def _wrong_feed(self, request: OutputRequest, completion: Completion) -> str | None:
        """Check that the model went on from the tokens that the user gets."""
        ids = [*request.ids, *completion.tokens[:-1]]
        for row in self._record.rows(completion.id):
            for position, (fed, right) in enumerate(zip(row.ids, ids[row.start :], strict=False), start=row.start):
                if fed != right:
                    return f"The model was fed token {fed} at position {position}, and the reply has {right} there."
        return None

    def _check_tokens(
        self, request: OutputRequest, completion: Completion, tally: Tally, sibling: list[int]
    ) -> Iterator[Problem]:
        sampling, tokens, logprobs = request.sampling, completion.tokens, completion.logprobs
        if sampling.logprobs is None and not sampling.logprob_token_ids:
            if logprobs and sampling.prompt_logprobs is None:
                yield Code.LOGPROBS, "Log-probabilities are returned, and the request asks for none."
            logprobs = None
        elif len(logprobs or ()) != len(tokens):
            yield Code.LOGPROBS, f"There are log-probabilities for {len(logprobs or ())} of {len(tokens)} tokens."
            logprobs = None
        elif problem := _wrong_sum(completion):
            yield Code.LOGPROBS, problem
        seen, steps = False, {row.start + len(row.ids) - len(request.ids) for row in self._record.rows(completion.id)}
        after_drafts = {r.start + len(r.ids) - len(request.ids) for r in self._record.rows(completion.id) if r.drafts}
        for step, token in enumerate(tokens):
            attempts = [
                self._check_token(request, tokens[: step + 1], given, logprobs[step] if logprobs else None)
                for given in self._record.inputs(request, completion.id, step)
            ]
            if not attempts and seen and step not in steps:
                yield Code.REPLY, f"The reply has token {token} as output token {step}, which no step sampled."
                return
            if not attempts:
                self._gaps.append(_NO_LOGITS)
                continue
            seen = True
            problems, expected = min(attempts, key=lambda attempt: len(attempt[0]))
            draft = ", which was a draft" * (step + 1 in after_drafts)
            yield from ((code, f"{message} This is output token {step}{draft}.") for code, message in problems)
            if expected is None:
                return
            if sampling.temperature > 0 and expected.may_keep[token]:
                tally.add(token, expected, tokens[step - 1] if step else None, next(iter(sibling[step:]), None))

    def _check_token(
        self, request: OutputRequest, tokens: list[int], given: SamplerInput, entries: list[Logprob] | None
    ) -> tuple[list[Problem], Distribution | None]:
        """Check the last of `tokens`. Also return its distribution, or None if later tokens cannot be checked."""
        sampling, rules, token, logits = request.sampling, self._rules, tokens[-1], given.logits.copy()
        if not 0 <= token < len(logits):
            return [(Code.CHOSEN_TOKEN, f"The reply has token {token}, which is outside the vocabulary.")], None
        logits[rules.masked_tokens] = -np.inf
        scores = penalised(logits, request, tokens[:-1], rules, self._ends)
        if scores.max() == -np.inf:
            self._gaps.append(f'The parameters of "{request.name}" rule out every token.')
            return [], None
        expected = distribution(scores, sampling, rules)
        found = {Code.CHOSEN_TOKEN: wrong_choice(token, expected, sampling)}
        if given.recomputed is not None:
            self._own_rows.add(own_row := given.is_own_row(self._epsilon))
            if own_row is False:
                found[Code.SAMPLER_INPUT] = "The sampler's logits are not those of the request's last position."
        if given.drawn is not None and given.drawn.shape == logits.shape:
            found[Code.DISTRIBUTION] = wrong_draw(given.drawn, expected)
        if entries is not None and (base := self._logprob_logits(request, logits, scores, expected)) is not None:
            count, listed = sampling.logprobs or 0, sampling.logprob_token_ids
            wrong = wrong_logprobs(entries, log_softmax(base), token, count, listed, 10 * slack(base))
            found[Code.LOGPROBS] = wrong or self._wrong_texts(entries, tokens[:-1])
        return [(code, message) for code, message in found.items() if message], expected

    def _logprob_logits(
        self, request: OutputRequest, raw: np.ndarray, scores: np.ndarray, expected: Distribution
    ) -> np.ndarray | None:
        """Return the logits whose softmax the engine says it returns, or None if they are not known."""
        kind = self._rules.logprobs
        if kind is None:
            self._gaps.append(_OTHER_LOGPROBS)
            return None
        if kind == "filtered" and request.sampling.temperature > 0:
            certain = np.array_equal(expected.must_keep, expected.may_keep)
            return np.where(expected.may_keep, expected.scores, -np.inf) if certain else None
        return {"raw": raw, "penalised": scores}.get(kind, expected.scores)

    def _wrong_texts(self, entries: list[Logprob], earlier: list[int]) -> str | None:
        size = self._vocabulary.size
        known = [entry for entry in entries if entry.token < size] if max(earlier, default=0) < size else []
        first = None
        for decode in self._vocabulary.decoders:
            if (problem := wrong_texts(known, earlier, decode)) is None:
                return None
            first = first or problem
        return first

    def _check_ending(self, request: OutputRequest, completion: Completion) -> list[Problem]:
        # Engines differ on the text of an id that only pads the vocabulary.
        known = all(0 <= token < self._vocabulary.size for token in (*request.ids, *completion.tokens))
        attempts = []
        for decode in self._vocabulary.decoders if known else ():
            texts = ending.Texts(request, completion.tokens, decode)
            attempts.append([*ending.check(request, completion, self._rules, self._ends, texts)])
            if not attempts[-1]:
                return []
        return attempts[0] if attempts else [*ending.check(request, completion, self._rules, self._ends, None)]

    def _wrong_twin(self, request: OutputRequest, reply: Reply) -> str | None:
        twin = self._replies.get(request.twin or "")
        if twin is None or not self._rules.keeps_seeds or twin.state != "finished":
            return None
        first, second = ([c.tokens for c in sorted(r.completions, key=lambda c: c.index)] for r in (twin, reply))
        if first == second:
            return None
        return f"Two requests with the same seed, parameters and logits give different tokens: {first} and {second}."

    def _wrong_prompt_logprobs(self, request: OutputRequest, reply: Reply) -> str | None:
        count, returned, ids = request.sampling.prompt_logprobs, reply.prompt_logprobs or [], request.ids
        if count is None:
            return "Prompt log-probabilities are returned, and the request asks for none." if returned else None
        if len(returned) != len(ids) or returned[0]:
            have = sum(map(bool, returned))
            return f"Of {len(ids)} prompt tokens, all but the first should have log-probabilities. {have} do."
        if self._rules.logprobs is None:
            self._gaps.append(_OTHER_LOGPROBS)
            return None
        for position, logits in sorted(self._record.prompt(reply.completions[0].id).items()):
            if np.isfinite(logits.max()):
                # These logits were computed a second time, in a matmul of another shape, so each may round differently.
                close = 10 * slack(logits) + 2 * self._epsilon * np.abs(logits[np.isfinite(logits)]).max()
                entries = returned[position + 1]
                wrong = wrong_logprobs(entries, log_softmax(logits), ids[position + 1], count, (), close)
                if problem := wrong or self._wrong_texts(entries, ids[1 : position + 1]):
                    return f"{problem} This is prompt token {position + 1}."
        return None


def _wrong_sum(completion: Completion) -> str | None:
    if completion.cumulative_logprob is None:
        return None
    pairs = zip(completion.tokens, completion.logprobs or (), strict=True)
    total = sum(next((entry.value for entry in entries if entry.token == token), 0.0) for token, entries in pairs)
    if np.isclose(completion.cumulative_logprob, total, rtol=1e-5, atol=1e-5):
        return None
    return f"The cumulative log-probability is {completion.cumulative_logprob:.5g}, and the tokens' sum is {total:.5g}."


def _describe(request: OutputRequest) -> str:
    parameters = ", ".join(f"{name}={value!r}" for name, value in request.sampling.changed().items())
    how = [parameters or "default parameters", *[f"streamed ({request.stream})"] * bool(request.stream)]
    steered = " difftest supplied its logits." * (request.steering is not None)
    return f'{"Input" if request.given else "Request"} "{request.name}": {", ".join(how)}.{steered}'
