"""The rules for a server's replies."""

from dataclasses import replace

import pytest

from difftest.judge import Evidence, server
from difftest.trace.plan import Plan
from difftest.trace.server import Message, Received, ServerExchange, ServerOptions, ServerReply, ServerRequest, ToolCall

CALL = ToolCall(name="book", arguments='{"days": 1, "solo": true}', id="a")
SENT = Message(reasoning="Why.", tool_calls=[CALL])
RIGHT = ServerReply(
    status=200, prompt_ids=[1, 2], tokens=[7, 2], message=SENT, finish_reason="tool_calls", received=Received()
)
DEFAULTS = {"temperature": 0.6, "top_k": 0, "top_p": 1.0, "min_p": 0.0, "repetition_penalty": 1.0}


def judged(**fields):
    """Return the codes of the findings, and why there can be no match."""
    forced = {"forced": [7, 2], "expected": SENT, "reply": RIGHT, "streamed": RIGHT}
    forced["body"] = {"messages": [], "max_tokens": 4}
    request = ServerRequest(name="r", ids=[[1, 2]], **forced | fields)
    exchange = ServerExchange(options=ServerOptions(forces=True), requests=[request])
    evidence = Evidence(plan=Plan(dtype="float32", inputs=[]), server=exchange)
    findings = server.judge_prompts(evidence).findings + server.judge_replies(evidence).findings
    return [finding.code for finding in findings], server.required(evidence, 0)


def calling(arguments):
    return replace(
        RIGHT, message=Message(content="\n", reasoning="\nWhy.", tool_calls=[replace(CALL, arguments=arguments)])
    )


@pytest.mark.parametrize(
    ("fields", "codes"),
    [
        ({"reply": calling('{"solo":true,"days":1}')}, []),
        ({"reply": calling('{"days": 1, "solo": 1}')}, ["tool-call"]),
        ({"reply": calling('{"days": "1", "solo": true}')}, ["tool-call"]),
        ({"reply": replace(RIGHT, message=replace(SENT, content="Why."))}, ["reasoning"]),
        ({"reply": replace(RIGHT, tokens=[7, 2, 2, 2])}, ["stopping"]),
        ({"reply": replace(RIGHT, finish_reason="stop")}, ["finish-reason", "stream"]),
        ({"streamed": calling('{"days": 1')}, ["stream"]),
        ({"reply": ServerReply(status=500, error="HTTP 500", received=Received())}, ["reply"]),
        ({"reply": replace(RIGHT, prompt_ids=[1, 3])}, ["chat-ids"]),
        ({"reply": replace(RIGHT, prompt_ids=None, prompt_tokens=3)}, ["chat-ids"]),
    ],
)
def test_a_reply_must_be_the_message_that_was_forced(fields, codes):
    assert judged(**fields) == (codes, None)


@pytest.mark.parametrize(
    ("reply", "reason"),
    [
        (replace(RIGHT, tokens=[9, 9], message=Message()), "could not force"),
        (ServerReply(status=400, error="HTTP 400"), "refuses"),
        (replace(RIGHT, received=None), "cannot see"),
    ],
)
def test_a_reply_that_was_not_forced_is_neither_a_fault_nor_a_match(reply, reason):
    codes, shortfall = judged(reply=reply)
    assert (codes, reason in shortfall) == ([], True)


@pytest.mark.parametrize("status", [400, 500])
def test_a_chat_that_the_server_refuses_allows_no_match(status):
    refused = ServerReply(status=status, error=f"HTTP {status}")
    assert judged(forced=[], reply=refused) == ([], f'The server refuses "r". HTTP {status}')


def test_a_stop_string_and_max_tokens_end_a_reply():
    text, stop = Message(content="Go no"), {"messages": [], "max_tokens": 5, "stop": ["rth"]}
    ended = replace(RIGHT, tokens=[7], message=text, finish_reason="stop")
    cut = {"body": {"messages": [], "max_tokens": 2}, "expected": text, "streamed": None}

    assert judged(body=stop, expected=text, reply=ended, streamed=ended) == ([], None)
    assert judged(body=stop, expected=text, reply=replace(RIGHT, message=Message(content="Go north")))[0] == [
        "stopping"
    ]
    assert judged(reply=replace(ended, tokens=[7, 2], finish_reason="length"), **cut) == ([], None)
    assert judged(reply=replace(ended, tokens=[7, 2]), **cut) == (["finish-reason"], None)
    assert judged(reply=replace(ended, tokens=[7, 2, 2], finish_reason="length"), **cut) == (["stopping"], None)


@pytest.mark.parametrize(
    ("sent", "arrived", "codes"),
    [
        ({"temperature": 0}, {"temperature": 1, "top_k": 1}, []),
        ({"temperature": 0}, {}, ["sampling-parameters"]),
        ({"presence_penalty": 0.25}, {"presence_penalty": 0}, ["sampling-parameters"]),
    ],
)
def test_the_parameters_of_a_request_must_reach_the_engine(sent, arrived, codes):
    reply = replace(RIGHT, received=Received(sampling=DEFAULTS | arrived))
    assert judged(forced=[], parameters=DEFAULTS | sent, reply=reply) == (codes, None)


@pytest.mark.parametrize(
    ("ours", "theirs", "codes"),
    [
        ({"top_k": -1}, {}, []),
        ({"temperature": 0}, {"temperature": 1, "top_k": 1}, []),
        ({"temperature": 0}, {}, ["sampling-defaults"]),
        ({}, {"temperature": 0}, ["sampling-defaults"]),
        ({"top_p": 0.9}, {}, ["sampling-defaults"]),
    ],
)
def test_defaults_are_compared_by_their_effect(ours, theirs, codes):
    reply = replace(RIGHT, received=Received(sampling=DEFAULTS | theirs))
    assert judged(forced=[], defaults=DEFAULTS | ours, reply=reply) == (codes, None)


@pytest.mark.parametrize(("count", "codes"), [(2, []), (0, ["reply"])])
def test_the_usage_counts_the_forced_tokens(count, codes):
    assert judged(reply=replace(RIGHT, completion_tokens=count)) == (codes, None)
