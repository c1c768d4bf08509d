"""The output stage's oracle, on replies that are written out by hand."""

import math
from dataclasses import replace

import numpy as np
import pytest

from difftest.reference.output.distribution import distribution, log_softmax, penalised, wrong_draw
from difftest.reference.output.frequencies import Tally
from difftest.reference.output.oracle import Oracle, SamplerInput, Vocabulary
from difftest.reference.output.requests import DefaultRequests, Material
from difftest.trace.sampling import (
    Chunk,
    Completion,
    Generated,
    Logprob,
    OutputPlan,
    OutputRequest,
    Reply,
    Rules,
    SampledRow,
    Sampling,
)

PIECES = [b"<end>", b"<end2>", b"Hi", b" the", b" cat", b" sat", b" \xc3", b"\xa9"]
END, END2, HI, THE, CAT, SAT, LEAD, TAIL = range(len(PIECES))
SGLANG = Rules(order=["counts", "repetition", "bias"], penalises_prompt=False, renormalises=False, logprobs="tempered")


def decode(ids, skip):
    return b"".join(PIECES[token] for token in ids if not (skip and token <= END2)).decode(errors="replace")


def favouring(token):
    return np.where(np.arange(len(PIECES)) == token, 5.0, -np.arange(len(PIECES)) / 4)


class Record:
    def __init__(self, logits, fed=(), prompt=None):
        self._logits, self._fed, self._prompt = logits, fed, prompt or {}

    def rows(self, sample):
        return [SampledRow(id=sample, start=0, ids=list(self._fed))]

    def inputs(self, request, sample, token):
        yield from (SamplerInput(np.array(row, dtype=float)) for row in self._logits[token : token + 1])

    def prompt(self, sample):
        return self._prompt


def request(stream=None, ids=(HI,), **sampling):
    return OutputRequest(name="r", ids=list(ids), sampling=Sampling(**{"temperature": 0, **sampling}), stream=stream)


def outputs(sent, reply, record, rules=None):
    generated = Generated(rules=rules or Rules(), replies={"r": reply})
    plan = OutputPlan(requests=[sent], end_tokens=[END, END2])
    return Oracle(plan, generated, record, Vocabulary([decode], len(PIECES)), 2**-23).compare()


def codes(sent, tokens, text, finish="length", stop=None, *, logits=None, rules=None, fed=(), **more):
    completion = Completion(id="r", tokens=tokens, text=text, finish_reason=finish, stop_reason=stop, **more)
    reply = Reply(completions=[completion], prompt_tokens=len(sent.ids), state="finished")
    record = Record([*map(favouring, tokens)] if logits is None else logits, fed)
    return [wrong.code for wrong in outputs(sent, reply, record, rules).wrong]


def kept(logits, rules=None, **sampling):
    found = distribution(np.array(logits, dtype=float), Sampling(**sampling), rules or Rules())
    return np.flatnonzero(found.must_keep).tolist(), np.flatnonzero(found.may_keep).tolist()


@pytest.mark.parametrize(
    ("rules", "expected"),
    [(Rules(), [(4 + 1) / 2 - 2 * 0.5 - 0.25, -1 * 2, 3]), (SGLANG, [(4 - 2 * 0.5 - 0.25) / 2 + 1, -1, 3])],
)
def test_each_engine_has_its_own_order_of_bias_and_penalties(rules, expected):
    sent = request(ids=[1], repetition_penalty=2, frequency_penalty=0.5, presence_penalty=0.25, logit_bias={"0": 1})
    assert penalised(np.array([4.0, -1, 3]), sent, [0, 0], rules, ()).tolist() == expected


@pytest.mark.parametrize(("earlier", "masked"), [([], [0, 2]), ([3], [0, 1, 2]), ([3, 3], [1]), ([3, 1], [])])
def test_min_tokens_and_bad_words_mask_tokens(earlier, masked):
    sent = request(min_tokens=2, stop_token_ids=[2])
    sent.bad_word_ids = [[3, 1]]
    assert np.flatnonzero(np.isinf(penalised(np.zeros(4), sent, earlier, Rules(), [0]))).tolist() == masked


def test_filters_keep_the_right_tokens():
    logits = np.log([0.3, 0.28, 0.22, 0.2])
    assert kept(logits, top_k=2) == ([0, 1], [0, 1])
    assert kept(logits, top_p=0.59) == ([0, 1, 2], [0, 1, 2])
    assert kept(logits, min_p=0.7) == ([0, 1, 2], [0, 1, 2])
    assert kept(logits, min_p=0.7, temperature=0.5) == ([0, 1], [0, 1])
    assert kept(logits, top_k=3, top_p=0.65) == ([0, 1], [0, 1])
    assert kept(logits, SGLANG, top_k=3, top_p=0.65) == ([0, 1, 2], [0, 1, 2])


def test_a_tie_at_the_edge_of_a_filter_may_go_either_way():
    assert kept([3, 1, 1, 0], top_k=2) == ([0], [0, 1, 2])
    assert kept(np.log([0.4, 0.25, 0.25, 0.1]), top_p=0.5) == ([0], [0, 1, 2])
    assert kept([3, 3, 1], temperature=0) == ([], [0, 1])


def test_top_p_cannot_tell_apart_probabilities_that_are_closer_than_its_search():
    logits = np.log([0.996, 0.001001, 0.001, 0.0009, 0.0006, 0.000499])
    assert kept(logits, top_p=0.9965) == ([0], [0, 1, 2])
    assert kept(logits, Rules(top_p_resolution=0), top_p=0.9965) == ([0, 1], [0, 1])


def test_the_logits_of_the_final_draw_are_compared_exactly():
    expected = distribution(np.array([2.0, 1, 0, -1]), Sampling(temperature=0.5, top_k=2), Rules())
    assert wrong_draw(np.array([14, 12, -np.inf, -np.inf]), expected) is None
    assert "token 2 should not be among them" in wrong_draw(np.array([4, 2, 0, -np.inf]), expected)
    assert "token 1 should be among them" in wrong_draw(np.array([4, -np.inf, -np.inf, -np.inf]), expected)
    assert "draws token 1 with a log-probability" in wrong_draw(np.array([4, 2.01, -np.inf, -np.inf]), expected)


def tally(expected, tokens):
    counted = Tally()
    for previous, token in zip([None, *tokens], tokens, strict=False):
        counted.add(token, expected, previous, None)
    return counted.wrong()


def test_right_draws_raise_no_alarm_and_a_wrong_temperature_does():
    chance = np.random.default_rng(0)
    for _ in range(40):
        logits = chance.normal(size=30) * 2
        expected = distribution(logits, Sampling(), Rules())
        assert tally(expected, chance.choice(30, 100, p=np.exp(log_softmax(logits))).tolist()) is None
    assert tally(expected, chance.choice(30, 256, p=np.exp(log_softmax(logits / 2))).tolist()) is not None


def test_a_few_draws_show_noise_that_is_missing_or_reused():
    flat = distribution(-np.arange(200) / 1e3, Sampling(), Rules())
    assert "the most likely token in 5 of 5 draws" in tally(flat, [0] * 5)
    assert "the same token as in the step before in 5 of 5" in tally(flat, [77] * 6)


def test_greedy_must_choose_the_best_token_or_one_that_ties_with_it():
    sent = request(max_tokens=1)
    assert codes(sent, [CAT], " cat", logits=[favouring(THE)]) == ["chosen-token"]
    assert codes(sent, [CAT], " cat", logits=[np.maximum(favouring(THE), favouring(CAT))]) == []


def test_the_model_must_go_on_from_the_returned_token():
    assert codes(request(max_tokens=2), [THE, CAT], " the cat", fed=[HI, THE]) == []
    assert codes(request(max_tokens=2), [THE, CAT], " the cat", fed=[HI, SAT]) == ["fed-token"]


@pytest.mark.parametrize(
    ("recomputed", "expected", "unchecked"),
    [
        ([favouring(THE), favouring(CAT) + 0.01], [], False),
        ([favouring(THE), favouring(SAT)], ["sampler-input"], False),
        ([favouring(THE) * 2, favouring(CAT) * 2], [], True),  # a model that scales every row after its head
        ([favouring(THE)[:-1], favouring(CAT)[:-1]], [], True),
    ],
)
def test_the_sampler_must_get_the_requests_own_row(recomputed, expected, unchecked):
    tokens = [THE, CAT]
    record = Record([])
    record.inputs = lambda _, __, step: [SamplerInput(favouring(tokens[step]), recomputed=recomputed[step])]
    completion = Completion(id="r", tokens=tokens, text=" the cat", finish_reason="length")
    reply = Reply(completions=[completion], prompt_tokens=1, state="finished")
    found = outputs(request(max_tokens=2), reply, record)

    assert [wrong.code for wrong in found.wrong] == expected
    assert ["each request gets its own" in gap.reason for gap in found.gaps] == [True] * unchecked


RIGHT = log_softmax(favouring(CAT))


@pytest.mark.parametrize(
    ("entries", "right"),
    [
        ([(CAT, RIGHT[CAT], 1, " cat"), (END, RIGHT[END], 2, "<end>")], True),
        ([(CAT, RIGHT[CAT] / 2, 1, " cat"), (END, RIGHT[END], 2, "<end>")], False),
        ([(CAT, math.nan, 1, " cat"), (END, RIGHT[END], 2, "<end>")], False),
        ([(CAT, RIGHT[CAT], 0, " cat"), (END, RIGHT[END], 2, "<end>")], False),
        ([(CAT, RIGHT[CAT], 1, "cat"), (END, RIGHT[END], 2, "<end>")], False),
        ([(CAT, RIGHT[CAT], 1, " cat")], False),
        ([(CAT, RIGHT[CAT], 1, " cat"), (HI, RIGHT[HI], 4, "Hi")], False),
        ([(CAT, RIGHT[CAT], 1, " cat"), (END, RIGHT[END], 2, "<end>"), (END2, RIGHT[END2], 3, "<end2>")], False),
    ],
)
def test_log_probabilities(entries, right):
    returned = [[Logprob(token=token, value=value, rank=rank, text=text) for token, value, rank, text in entries]]
    assert codes(request(max_tokens=1, logprobs=2), [CAT], " cat", logprobs=returned) == ["logprobs"] * (not right)


@pytest.mark.parametrize(("row", "found"), [(THE, []), (CAT, ["prompt-logprobs"])])
def test_a_prompt_token_is_scored_by_the_row_before_it(row, found):
    completion = Completion(id="r", tokens=[CAT], text=" cat", finish_reason="length")
    entry = Logprob(token=THE, value=log_softmax(favouring(row))[THE])
    reply = Reply(completions=[completion], prompt_tokens=2, prompt_logprobs=[[], [entry]], state="finished")
    record = Record([favouring(CAT)], prompt={0: favouring(THE)})
    sent = request(ids=[HI, THE], max_tokens=1, prompt_logprobs=0)
    assert [wrong.code for wrong in outputs(sent, reply, record).wrong] == found


@pytest.mark.parametrize(
    ("sampling", "reply", "found"),
    [
        ({}, ([THE, END2], " the", "stop", END2), []),
        ({"max_tokens": 3}, ([THE, END2, CAT], " the cat"), ["stopping"]),
        ({"max_tokens": 3, "ignore_eos": True}, ([THE, END2, CAT], " the cat"), []),
        ({"max_tokens": 3}, ([THE, CAT], " the cat"), ["stopping"]),
        ({"max_tokens": 1}, ([THE, CAT], " the cat"), ["stopping"]),
        ({"max_tokens": 1}, ([END], ""), ["finish-reason"]),
        ({"stop_token_ids": [CAT]}, ([THE, CAT], " the cat", "stop", CAT), ["text"]),
        ({"stop": ["e c"]}, ([THE, CAT], " th", "stop", "e c"), []),
        ({"stop": ["e c"]}, ([THE, CAT], " the", "stop", "e c"), ["text"]),
        ({"stop": ["e c"], "max_tokens": 3}, ([THE, CAT, SAT], " the cat sat"), ["stopping"]),
        ({"stop": ["e c"], "include_stop_str_in_output": True}, ([THE, CAT], " the c", "stop", "e c"), []),
        ({"stop": ["at", "ca"]}, ([CAT], " ", "stop", "ca"), []),
        ({"stop": ["at"], "min_tokens": 1}, ([CAT, SAT], " cat s", "stop", "at"), []),
        ({"max_tokens": 2}, ([THE, CAT], "thecat"), ["text"]),
        ({"max_tokens": 2}, ([LEAD, TAIL], " é"), []),
        ({"max_tokens": 2}, ([LEAD, TAIL], " "), ["text"]),
        ({"max_tokens": 2}, ([THE, LEAD], " the"), []),
        ({"max_tokens": 2}, ([THE, LEAD], " the \ufffd"), []),
    ],
)
def test_endings_and_text(sampling, reply, found):
    assert codes(request(**sampling), *reply) == found


@pytest.mark.parametrize(
    ("texts", "found"), [([" t", " the c"], []), ([" the", " the cat"], ["stream"]), (["", " the"], ["stream"])]
)
def test_a_stream_holds_back_what_may_be_a_stop_string_and_no_more(texts, found):
    chunks = [Chunk(text=text, tokens=n, finished=n == 3) for n, text in enumerate([*texts, " the ca"], start=1)]
    sent = request("delta", stop=["t s"])
    assert codes(sent, [THE, CAT, SAT], " the ca", "stop", "t s", chunks=chunks) == found


def test_an_engine_that_merges_parts_may_send_tokens_ahead_of_their_text():
    chunks = [Chunk(text=" the", tokens=2, finished=False), Chunk(text=" the cat", tokens=2, finished=True)]
    sent, rules = request("cumulative", max_tokens=2), Rules(streams_each_token=False)
    assert codes(sent, [THE, CAT], " the cat", chunks=chunks, rules=rules) == []


@pytest.mark.parametrize(("state", "code"), [("overran", "stopping"), ("lost", "reply"), ("finished", "reply")])
def test_a_request_with_no_sample_is_a_finding(state, code):
    assert [wrong.code for wrong in outputs(request(), Reply(state=state), Record([])).wrong] == [code]


def test_a_token_without_its_logits_is_a_gap():
    completion = Completion(id="r", tokens=[CAT], text=" cat", finish_reason="length")
    found = outputs(
        request(max_tokens=1), Reply(completions=[completion], prompt_tokens=1, state="finished"), Record([])
    )
    assert (found.wrong, [gap.stage for gap in found.gaps]) == ([], ["output"])
    assert found.requests == 0


def test_a_token_that_no_step_sampled_is_a_finding():
    assert codes(request(max_tokens=2), [CAT, CAT], " cat cat", logits=[favouring(CAT)], fed=[HI]) == ["reply"]


@pytest.mark.parametrize(
    ("effort", "configured", "found"), [("standard", False, ["reply"]), ("standard", True, []), ("quick", False, [])]
)
def test_a_default_request_may_be_refused_only_by_a_configured_engine(effort, configured, found):
    plan = OutputPlan(requests=[replace(request(), effort=effort)])
    generated = Generated(rules=Rules(), replies={"r": Reply(state="refused", refusal="No.")})
    result = Oracle(plan, generated, Record([]), Vocabulary([decode]), 2**-23).compare(configured=configured)
    assert ([wrong.code for wrong in result.wrong], len(result.gaps)) == (found, 0 if found else 1)


def test_the_default_requests_sample_in_the_rows_of_a_wide_batch():
    sent = DefaultRequests(Material(range(3, 99), [2], [5, 6, 7, 8], context=512, batch=40)).requests()
    last = next(request for request in sent if request.name == "filters in a wide batch")
    assert [request for request in sent if request.round == last.round].index(last) > 32
