"""Check where a completion ends, the reason that it gives, and its text."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

from difftest.findings import Code
from difftest.trace.sampling import Completion, OutputRequest, Rules

Decode = Callable[[Sequence[int], bool], str]
"""A function of token ids and of whether to skip special tokens."""

INCOMPLETE = "\ufffd"
_CONTEXT = 8
"""The prompt tokens that are decoded with the output. They decide whether its first token keeps a leading space."""


@dataclass(frozen=True)
class Ending:
    """One way in which a completion may end at a given token."""

    finish_reason: str
    stop_reason: int | str | None
    tokens: int
    """The number of tokens whose text is returned."""
    cut: int | None = None
    """The length to which a stop string cuts that text."""
    due: bool = True
    """Whether the engine must stop here. If not, it may."""

    def __str__(self) -> str:
        if self.stop_reason is None:
            return "it reached its maximum length"
        kind = "stop string" if isinstance(self.stop_reason, str) else "end or stop token"
        return f"of the {kind} {self.stop_reason!r}"


class Texts:
    """The text of a completion after each of its tokens."""

    def __init__(self, request: OutputRequest, tokens: list[int], decode: Decode) -> None:
        self._context, self._tokens, self._decode = request.ids[-_CONTEXT:], tokens, decode
        self.after = self._decoded(request.sampling.skip_special_tokens)

    def _decoded(self, skip: bool) -> list[str]:
        start = len(self._decode(self._context, skip))
        return [self._decode([*self._context, *self._tokens[:n]], skip)[start:] for n in range(len(self._tokens) + 1)]

    @cached_property
    def with_special_tokens(self) -> list[str]:
        return self._decoded(False)

    @cached_property
    def predictable(self) -> bool:
        """Whether every incremental decoder gives the same text.

        It does not if the prompt ends inside a character, or if a later token changes earlier text. That happens when
        a byte-fallback tokenizer meets bytes that are not UTF-8.
        """
        steady = all(text.startswith(self.after[self.complete(n)]) for n, text in enumerate(self.after[1:]))
        prompt = self._decode(self._context, True)
        return steady and bool(prompt) and not prompt.endswith(INCOMPLETE)

    def complete(self, count: int) -> int:
        """Return the most tokens, up to `count`, whose text does not end inside a character."""
        return next(n for n in range(count, -1, -1) if not self.after[n].endswith(INCOMPLETE))


def check(
    request: OutputRequest, completion: Completion, rules: Rules, end_tokens: Collection[int], texts: Texts | None
) -> Iterator[tuple[Code, str]]:
    """Yield what is wrong with the completion's end and text. Without `texts`, only its tokens are checked."""
    length, reason = len(completion.tokens), completion.stop_reason
    texts = texts if texts is not None and texts.predictable else None
    endings: list[Ending] = []
    for count in range(1, length + 1):
        endings = [*_endings(request, completion.tokens[:count], rules, end_tokens, texts)]
        if count < length and (due := next((ending for ending in endings if ending.due), None)):
            yield Code.STOPPING, f"Generation should end after {count} tokens because {due}. It went on to {length}."
            return
    if texts is None and reason in request.sampling.stop:
        endings.append(Ending("stop", reason, length))
    said = f"the finish reason {completion.finish_reason!r} and the stop reason {reason!r}"
    if not endings:
        yield Code.STOPPING, f"Generation ended after {length} tokens, with {said}. Nothing ends it there."
        return
    fitting = [ending for ending in endings if _fits(ending, completion, rules)]
    if not fitting:
        yield Code.FINISH_REASON, f"Generation ended because {endings[0]}, and the reply gives {said}."
    elif texts is not None:
        ending = fitting[0]
        # An engine may hold back a character that its last tokens leave incomplete.
        right = [texts.after[n][: ending.cut] for n in range(texts.complete(ending.tokens), ending.tokens + 1)]
        if completion.text not in right:
            yield Code.TEXT, f"The text is {_around(completion.text, right[-1])}."
            return
    if request.stream and (problem := _wrong_stream(request, completion, rules, texts)):
        yield Code.STREAM, problem


def _endings(
    request: OutputRequest, tokens: list[int], rules: Rules, end_tokens: Collection[int], texts: Texts | None
) -> Iterator[Ending]:
    sampling, count, last = request.sampling, len(tokens), tokens[-1]
    found: list[Ending] = []
    listed = last in sampling.stop_token_ids and not (sampling.ignore_eos and rules.ignores_stop_tokens)
    if listed or (last in end_tokens and not sampling.ignore_eos):
        found.append(Ending("stop", last, count if sampling.include_stop_str_in_output else count - 1))
    if texts is not None and sampling.stop and (count > sampling.min_tokens or not rules.delays_stop_strings):
        found += _at_stop_strings(request, count, rules, texts)
    yield from found
    full = count >= sampling.max_tokens or (rules.context is not None and len(request.ids) + count >= rules.context)
    if full and not any(ending.due for ending in found):
        yield Ending("length", None, count)


def _at_stop_strings(request: OutputRequest, count: int, rules: Rules, texts: Texts) -> Iterator[Ending]:
    sampling, text = request.sampling, texts.after[count]
    searched = len(texts.after[texts.complete(count - 1)])
    starts = {stop: text.find(stop, max(0, searched - len(stop) + 1)) for stop in sampling.stop}
    matches = [(stop, start, start + len(stop)) for stop, start in starts.items() if start >= 0]
    if rules.earliest_stop_string:
        matches.sort(key=lambda match: match[2])
    for stop, start, end in matches[:1]:
        cut = end if sampling.include_stop_str_in_output else start
        yield Ending("stop", stop, count, cut, due=not text.endswith(INCOMPLETE))
    # Engines differ on whether a special token that the text leaves out can match.
    for stop in (stop for stop, start in starts.items() if start < 0 and stop not in text):
        if stop in texts.with_special_tokens[count]:
            yield Ending("stop", stop, count, due=False)


def _fits(ending: Ending, completion: Completion, rules: Rules) -> bool:
    unnamed = completion.stop_reason is None and ending.stop_reason == rules.unnamed_end_token
    return completion.finish_reason == ending.finish_reason and (
        unnamed or completion.stop_reason == ending.stop_reason
    )


def _wrong_stream(request: OutputRequest, completion: Completion, rules: Rules, texts: Texts | None) -> str | None:
    sampling, chunks = request.sampling, completion.chunks
    if any(chunk.finished for chunk in chunks[:-1]):
        return "A part of the stream has a finish reason, and more parts follow it."
    if rules.streams_each_token and (counts := [c.tokens for c in chunks]) != [*range(1, len(completion.tokens) + 1)]:
        return f"The stream should grow by one token at a time. Its lengths are {counts}."
    held = 0 if sampling.include_stop_str_in_output else max(map(len, sampling.stop), default=1) - 1
    for chunk in chunks[:-1] if texts else ():
        assert texts is not None
        if not completion.text.startswith(chunk.text):
            return f"The stream sent {chunk.text!r}, which is not the start of the final text {completion.text!r}."
        known = texts.after[min(chunk.tokens, len(completion.tokens))]
        # Where parts are merged, one may have more tokens than it has text for.
        if rules.streams_each_token and not known.endswith(INCOMPLETE) and len(chunk.text) < len(known) - held:
            return f"After {chunk.tokens} tokens the stream had sent only {chunk.text!r} of {known!r}."
    return None


def _around(text: str, right: str) -> str:
    """Quote both texts from a little before their first difference."""
    same = next((n for n, (a, b) in enumerate(zip(text, right, strict=False)) if a != b), min(len(text), len(right)))
    start = max(0, same - 20)
    lead = "..." * bool(start)
    return f"{lead + text[start : start + 60]!r}, and its tokens give {lead + right[start : start + 60]!r}"
