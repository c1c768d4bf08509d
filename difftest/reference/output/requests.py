"""The output stage's default requests.

Most are steered: difftest supplies the logits that the sampler is given. A model's own logits would seldom reach an
end token, a stop string or the edge of a filter, and would reach different ones for each model.

The rounds matter too. An engine picks its sampling code by what a whole batch asks for, so each feature is sent both
beside others and alone.
"""

from __future__ import annotations

import itertools
import math
import random
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from difftest.trace.paths import WIDE_FROM
from difftest.trace.sampling import Level, OutputRequest, Sampling, Steering

Round = list[OutputRequest]

_CROWD = 200


@dataclass(frozen=True)
class Material:
    """What the requests are made of."""

    ordinary: Sequence[int]
    """The ids that are neither special nor end tokens."""
    ends: list[int]
    prompt: list[int]
    encode: Callable[[str], list[int]] | None = None
    decode: Callable[[Sequence[int]], str] | None = None
    context: int = 0
    chunk: int | None = None
    """The engine's context length, and the most tokens of a prompt in one step."""
    small: bool = False
    """Whether the model is small enough that a long prompt costs little."""
    deep: bool = False
    batch: int = 0
    """The most requests that the engine runs together."""


class DefaultRequests:
    def __init__(self, material: Material) -> None:
        self._material = material
        self._count = itertools.count()
        # Spread over the vocabulary, with its last id, since kernels work through it in blocks.
        ordinary = material.ordinary
        self._crowd = [ordinary[-1], *random.Random(0).sample(ordinary[:-1], min(_CROWD, len(ordinary) - 1))]
        self._words = [*dict.fromkeys([*material.prompt, *self._crowd])][:4]

    def requests(self) -> list[OutputRequest]:
        rounds = [
            [*self._endings(), *self._texts()],
            [*self._penalties()],
            [*self._filters()],
            [*self._unsteered()],
            *self._draws(3, 3),
            *([request] for request in self._alone()),
            *self._long(),
            *self._wide(),
            *(
                [replace(request, name=f"{request.name} (deep)", effort="deep") for request in batch]
                for batch in (self._deep() if self._material.deep else ())
            ),
        ]
        numbered = (replace(request, round=number) for number, batch in enumerate(rounds) for request in batch)
        context = self._material.context
        return [r for r in numbered if r.fills_context or len(r.ids) + r.sampling.max_tokens + 8 <= context]

    def _request(self, name: str, steering: Steering | None, max_tokens: int, **given: Any) -> OutputRequest:
        """Build a request. `given` has fields of `Sampling` and of `OutputRequest`. Sampling is greedy by default."""
        number = next(self._count)
        parameters = {key: given.pop(key) for key in [*given] if key in vars(Sampling())}
        sampling = Sampling(**{"temperature": 0.0, "max_tokens": max_tokens, **parameters})
        ids = given.pop("ids", None) or self._prompt(2 + number % 3)
        return OutputRequest(name=name, ids=ids, sampling=sampling, steering=steering, **given)

    def _prompt(self, length: int) -> list[int]:
        return list(itertools.islice(itertools.cycle(self._material.prompt), length))

    def _scripted(self, name: str, script: Sequence[int], max_tokens: int | None = None, **given: Any) -> OutputRequest:
        steps = [_ranked(token, self._crowd[0] if token != self._crowd[0] else self._crowd[1]) for token in script]
        return self._request(name, Steering(mean=-2, steps=steps), max_tokens or len(script) + 1, **given)

    def _noise(self, spread: float) -> Steering:
        return Steering(seed=next(self._count), mean=0, spread=spread)

    def _endings(self) -> Iterator[OutputRequest]:
        a, b, c, _ = self._words
        ends = self._material.ends
        for end in ends:
            yield self._scripted(f"end token {end}", [a, end], stop_token_ids=[c] * (end != ends[0]))
        if ends:
            yield self._scripted("end token at max_tokens", [ends[0]], 1, stream="delta")
            yield self._scripted("ignore_eos", [*ends, a], len(ends) + 1, ignore_eos=True)
            script = [a, ends[0], b]
            yield self._scripted("special token in the text", script, 3, ignore_eos=True, skip_special_tokens=False)
        yield self._scripted("stop token", [a, b], stop_token_ids=[c, b])
        yield self._scripted("stop token kept", [b], stop_token_ids=[b], include_stop_str_in_output=True)
        yield self._scripted("stop token and ignore_eos", [b], stop_token_ids=[b], ignore_eos=True)
        eager = Steering(mean=-2, steps=[_ranked(*ends, b, a)])
        yield self._request("min_tokens", eager, 4, min_tokens=2, stop_token_ids=[b])
        # These take over slots whose last requests had stop tokens, and min_tokens.
        yield self._scripted("after a stop token", [b, a], 2, follows="stop token")
        yield self._request("after min_tokens", eager, 2, follows="min_tokens")

    def _texts(self) -> Iterator[OutputRequest]:
        encode, decode = self._material.encode, self._material.decode
        if encode is None or decode is None:
            return
        script = encode(" é 東 to")
        yield self._scripted("text", script, len(script), ids=[*self._prompt(6), *encode("é")])
        script = encode(" a\n🙂 the")
        yield self._scripted("streamed text", script, len(script), stream="delta", stop=["the end"])
        script = encode(" in 🙂")
        yield self._scripted("text that ends early", script, len(script) - 1, stream="cumulative")

        script = encode(" the then sat on")
        stop = "en s"
        yield self._scripted("stop string", script, stop=["zq", stop])
        yield self._scripted("streamed stop string", script, stop=[stop, "e!"], stream="delta")
        kept: dict[str, Any] = {"include_stop_str_in_output": True, "stream": "cumulative"}
        yield self._scripted("stop string kept", encode(" he sat"), stop=["e s"], **kept)
        script = encode(" he sat")
        yield self._scripted("stop string in a cumulative stream", script, stop=["e sa"], stream="cumulative")
        script = encode("z the")
        if len(piece := decode(script)[len(decode(script[:-1])) :]) > 1:
            yield self._scripted("two stop strings in one token", script, len(script), stop=[piece[1:], piece[:-1]])
        first, second = encode(" z")[-1], encode(" q")[-1]
        if first != second:
            yield self._scripted("stop string before min_tokens", [first, first], stop=["z"], min_tokens=1)
            yield self._scripted("stop string in the first token", [second], stop=["q"])
        if len(word := encode("zq\tx")[:8]) > 1 and word == encode("zq\tx"):
            script = [word[-1], *word, word[-1]]
            yield self._scripted("bad words", script, len(script), bad_words=["zq\tx"], bad_word_ids=[word])

    def _penalties(self) -> Iterator[OutputRequest]:
        a, b, c, d = self._crowd[:4]
        close = Steering(steps=[[Level(tokens=[t], logit=x) for t, x in zip((a, b, c), (4, 3.5, 2.6), strict=True)]])
        signs = [Level(tokens=[t], logit=x) for t, x in zip((a, b, c, d), (1.5, 0.9, -0.4, -1.1), strict=True)]
        mixed, prompt = Steering(mean=-9, steps=[signs]), [d, a, *self._prompt(1)]
        shown = {"ids": prompt, "temperature": 0.8, "logprobs": 5}
        everything = {"repetition_penalty": 1.3, "frequency_penalty": 0.4, "presence_penalty": 0.3}
        bias = {str(b): -1.5, str(c): 1.25, str(a): 0.5}
        yield self._request("every penalty", mixed, 6, **shown, **everything, logit_bias=bias, seed=1, preempted=True)
        # A scheduler in another process may be some steps further on when the order to preempt reaches it.
        longer = {"preempted": True, "unless": "shows_distribution"}
        yield self._request("every penalty, for longer", mixed, 14, **shown, **everything, **longer)
        opposite = {"repetition_penalty": 0.8, "frequency_penalty": -0.3, "presence_penalty": -0.6}
        yield self._request("negative penalties", mixed, 3, **shown, **opposite, seed=200, stream="delta")
        yield self._request("repetition penalty", close, 2, ids=prompt, repetition_penalty=1.25)
        yield self._request("frequency penalty", close, 6, frequency_penalty=0.6)
        yield self._request("presence penalty", close, 4, presence_penalty=1.0)
        yield self._request("logit bias", close, 1, logit_bias={str(a): -0.4, str(c): 1.2, str(d): 5}, logprobs=0)
        yield self._request("allowed tokens", close, 1, allowed_token_ids=[d, c])
        yield self._request("listed log-probabilities", mixed, 2, logprob_token_ids=[d, b])
        if self._material.encode is not None:
            script = self._material.encode("é🙂")
            yield self._scripted("log-probabilities of split characters", script, len(script), logprobs=2)
        yield self._request("after a bias", close, 1, follows="logit bias")
        again = shown | {"ids": self._prompt(2), "repetition_penalty": 1.1, "frequency_penalty": 0.2, "seed": 300}
        yield self._request("after penalties", mixed, 2, **again, follows="negative penalties")

    def _filters(self) -> Iterator[OutputRequest]:
        yield self._request("greedy beside filters", self._noise(2), 2)
        yield self._request("top_k", self._noise(1), 1, temperature=1.3, top_k=50)
        yield self._request("top_p", self._noise(3), 2, temperature=0.9, top_p=0.8)
        yield self._request("min_p", self._noise(2), 2, temperature=0.7, min_p=0.05)
        every = {"temperature": 1.2, "top_k": 12, "top_p": 0.7, "min_p": 0.1}
        yield self._request("every filter", self._noise(2), 1, **every, repetition_penalty=1.2)
        yield self._request("after filters", self._noise(2), 1, temperature=1.0, follows="every filter")
        seeded = self._request("seed", self._noise(0.2), 2, temperature=1.0, top_k=100, seed=2**40 + 500)
        yield seeded
        yield replace(seeded, name="the same seed", twin="seed", follows="top_k")

    def _unsteered(self) -> Iterator[OutputRequest]:
        """Yield the requests that use the model's logits. Prompts end before, at and after the end of a chunk."""
        own = {"ids": self._prompt(2), "logprobs": 3}
        yield self._request("greedy", None, 3, **own, stream="cumulative")
        yield self._request("sampled", None, 2, **own, temperature=0.8, top_k=20, top_p=0.9, seed=400)
        accented = self._material.encode("é") if self._material.encode else []
        scored = {"ids": [*self._prompt(3), *accented, *self._prompt(4)][:7], "prompt_logprobs": 2, "logprobs": 2}
        yield self._request("prompt log-probabilities", None, 1, **scored)
        yield self._request("short prompt log-probabilities", None, 1, ids=self._prompt(2), prompt_logprobs=1)
        streamed = {"ids": self._prompt(7)[1:], "prompt_logprobs": 0, "stream": "delta"}
        yield self._request("streamed prompt log-probabilities", None, 2, **streamed, chunk=3)

    def _draws(self, n: int, length: int) -> Iterator[Round]:
        """Yield the rounds that test how often each token is drawn."""
        top, crowd = self._crowd[0], self._crowd[1:]

        def against_crowd(chance: float, temperature: float) -> Steering:
            gap = temperature * math.log(chance / (1 - chance) * len(crowd))
            return Steering(mean=-60, steps=[[Level(tokens=[top], logit=0), Level(tokens=crowd, logit=-gap)]])

        likely, unlikely = against_crowd(0.98, 0.6), against_crowd(0.02, 1.4)
        yield [
            self._request("samples", unlikely, length, n=n, temperature=1.4),
            self._request("one likely token", likely, length, n=n, temperature=0.6, stream="cumulative"),
        ]
        yield [self._request("seeded samples", unlikely, length, n=n, temperature=1.4, seed=600, stream="delta")]

        def shares(*chances: float) -> Steering:
            levels = [Level(tokens=[t], logit=math.log(chance)) for t, chance in zip(crowd, chances, strict=False)]
            return Steering(steps=[levels])

        edge = 0.5 * math.log(0.2)
        sides = [[Level(tokens=[top], logit=0), Level(tokens=crowd, logit=edge * side)] for side in (0.97, 1.03)]
        many = {"n": max(n, 8), "temperature": 1.0, "unless": "shows_distribution"}
        yield [
            self._request("the edge of top_k", shares(0.34, 0.335, 0.325), max(length, 4), **many, top_k=2),
            self._request("the edge of top_p", shares(0.34, 0.335, 0.325), max(length, 4), **many, top_p=0.6),
            self._request(
                "the edge of min_p", Steering(steps=sides), 4, **many | {"n": 4, "temperature": 0.5}, min_p=0.2
            ),
        ]

    def _alone(self) -> Iterator[OutputRequest]:
        a, b = self._crowd[:2]
        close = Steering(steps=[[Level(tokens=[a], logit=4), Level(tokens=[b], logit=3.7)]])
        yield self._request("temperature alone", self._noise(2), 1, temperature=0.5, logprobs=1)
        yield self._request("top_k alone", self._noise(0.2), 1, temperature=1.0, top_k=2)
        yield self._request("top_p alone", self._noise(0.5), 1, temperature=1.0, top_p=0.02)
        yield self._request("min_p alone", self._noise(0.3), 1, temperature=1.0, min_p=0.9)
        yield self._request("logit bias alone", close, 1, logit_bias={str(b): 0.5})
        yield self._request("min_tokens alone", close, 1, min_tokens=1, stop_token_ids=[a])
        yield self._request("allowed tokens alone", close, 1, allowed_token_ids=[b])
        for name, value in (("repetition_penalty", 1.2), ("frequency_penalty", 0.5), ("presence_penalty", 0.5)):
            yield self._request(f"{name} alone", close, 2, **{name: value})

    def _long(self) -> Iterator[Round]:
        material, (a, b, *_) = self._material, self._words
        if material.context > 16:
            ids = self._prompt(material.context - 2)
            yield [self._scripted("the context length", [a, b], 4, ids=ids, fills_context=True)]
        if material.chunk and material.small:
            yield [self._long_scored_prompt(material.chunk, unless="sets_chunk")]

    def _wide(self) -> Iterator[Round]:
        """Yield a wide batch. The requests in its last rows use every part of the sampler."""
        if self._material.batch < WIDE_FROM + 1:
            return
        a, b, c = self._crowd[:3]
        ids, tokens = self._prompt(1), itertools.cycle(self._crowd)
        ahead = [self._scripted(f"row {row}", [next(tokens)], 2, ids=ids) for row in range(WIDE_FROM - 1)]
        close = Steering(mean=-2, steps=[[Level(tokens=[t], logit=x) for t, x in ((a, 4), (b, 3.5), (c, 2))]])
        changed = {"ids": ids, "logprobs": 1, "presence_penalty": 1.0, "logit_bias": {str(b): 0.8}}
        filters = {"temperature": 0.7, "top_k": 12, "top_p": 0.9, "min_p": 0.05}
        yield [
            *ahead,
            self._request("greedy in a wide batch", close, 2, **changed),
            self._request("filters in a wide batch", self._noise(1), 2, **changed, **filters),
        ]

    def _long_scored_prompt(self, chunk: int, **given: Any) -> OutputRequest:
        scored = {"ids": self._prompt(chunk + 3), "prompt_logprobs": 1, "logprobs": 1}
        return self._request("long prompt log-probabilities", None, 1, **scored, **given)

    def _deep(self) -> Iterator[Round]:
        yield from self._draws(16, 16)
        if self._material.chunk:
            yield [self._long_scored_prompt(self._material.chunk)]
        free = {"temperature": 1.0, "seed": 700, "ignore_eos": True, "frequency_penalty": 0.2, "logprobs": 2}
        yield [
            self._request("long output", None, 60, **free, top_p=0.95),
            self._request("long stream", None, 60, **free, top_k=30, stream="delta", preempted=True),
        ]


def _ranked(*tokens: int) -> list[Level]:
    """Return levels that put `tokens` above the noise, in this order."""
    return [Level(tokens=[token], logit=6.0 + len(tokens) - index) for index, token in enumerate(tokens)]
