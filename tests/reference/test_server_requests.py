"""The requests that are planned for a server, with chat templates that differ as real ones do."""

from types import SimpleNamespace

import pytest

from benchmarks.detection.deployments.checkpoint import TEMPLATE
from difftest.engines.hf.loading import Frontend
from difftest.reference.server.chats import Chats
from difftest.reference.server.jobs import _Planner
from difftest.trace.lora import LoraAdapter
from difftest.trace.plan import Plan, PlannedInput
from difftest.trace.server import ServerOptions

ARGUMENTS = "{{ call.function.arguments | tojson }}"


@pytest.fixture
def planned(made):
    def plan(template, **fields):
        frontend = Frontend(folder := str(made("qwen3")), False)
        frontend.tokenizer.chat_template = template
        reference = SimpleNamespace(frontend=frontend, request=SimpleNamespace(reference=folder, template_defaults={}))
        plan = Plan(dtype="float32", **{"inputs": []} | fields)
        exchange = _Planner(Chats(reference, plan), plan, ServerOptions(forces=True, tool_parser="p")).exchange()
        return {request.name.removeprefix("server: "): request for request in exchange.requests}, frontend.tokenizer

    return plan


@pytest.mark.parametrize("printed", [ARGUMENTS, "{{ call.function.arguments }}", "{{ '' + call.function.arguments }}"])
def test_a_forced_call_has_json_arguments_however_the_template_takes_them(planned, printed):
    requests, _ = planned(TEMPLATE.replace(ARGUMENTS, printed))
    assert '{"name": "book", "arguments": {"days": 1, "to": "21"}}' in requests["tool call"].forced_text


def test_text_is_forced_only_before_a_call(planned):
    after = TEMPLATE.replace("{{ message.content }}", "{{ '' if message.tool_calls else message.content }}").replace(
        "</tool_call>", "</tool_call>{{ message.content }}"
    )
    assert {*planned(TEMPLATE)[0]} - {*planned(after)[0]} == {"text and tool call"}


def test_the_keys_of_an_earlier_call_may_come_in_either_order(planned):
    requests, tokenizer = planned(TEMPLATE.replace(ARGUMENTS, "{{ call.function | tojson }}"))
    texts = [tokenizer.decode(ids) for ids in requests["tool result"].ids]
    assert ['{"arguments": {"to"' in text for text in texts] == [False, True]


def test_the_inputs_of_a_case_with_adapters_are_sent_too(planned):
    inputs, adapters = [PlannedInput(name="own", prompt="Hi", adapter="a")], [LoraAdapter(name="a", folder="")]
    requests, _ = planned(None, inputs=inputs, adapters=adapters)
    assert (requests["own"].body["prompt"], requests["completion for adapter a"].adapter) == ("Hi", "a")
