"""Tools, tool calls and template variables reach the chat template of transformers and of each engine."""

import json

import pytest
from PIL import Image
from transformers import AutoTokenizer

from difftest.case import load_case
from difftest.engines.base import data_url
from difftest.errors import BadUsage

# Like most templates of text models, it takes only strings as content.
TEMPLATE = """\
{%- if tools %}{% for tool in tools %}{{ tool | tojson }}{% endfor %}{% endif -%}
{%- for message in messages -%}
  {{- '<|role|>' + message.role + ':' + message.content -}}
  {%- for call in message.tool_calls or [] %}{{ call.function.name }}{{ call.function.arguments | tojson }}{% endfor -%}
  {%- if message.role == 'tool' %}#{{ message.tool_call_id }}{% endif -%}
  {%- if message.role == 'system' %}{{ raise_exception('No system turns.') }}{% endif -%}
{%- endfor -%}
{{- '<|role|>assistant:' -}}
{%- if enable_thinking is false %}<no-think>{% endif -%}
"""
ADD = {"name": "add", "description": "Adds.", "parameters": {"type": "object"}}
CALL = {"id": "c1", "type": "function", "function": {"name": "add", "arguments": '{"b":2,"a":"é"}'}}
HI = [{"role": "user", "content": "Hi"}]
INPUTS = [
    {
        "name": "tools",
        "tools": [{"type": "function", "function": ADD}],
        "messages": [
            *HI,
            {"role": "assistant", "content": None, "tool_calls": [CALL]},
            {"role": "tool", "tool_call_id": "c1", "content": "3"},
        ],
    },
    {"name": "variable", "messages": HI, "tools": [], "chat_template_kwargs": {"enable_thinking": False}},
    {"name": "parts", "messages": [{"role": "user", "content": [{"type": "text", "text": text} for text in "ab"]}]},
]
RENDERED = {
    "tools": '{"type": "function", "function": {"description": "Adds.", "name": "add", '
    '"parameters": {"type": "object"}}}'
    '<|role|>user:Hi<|role|>assistant:add{"b": 2, "a": "é"}<|role|>tool:3#c1<|role|>assistant:',
    "variable": "<|role|>user:Hi<|role|>assistant:<no-think>",
    "parts": "<|role|>user:a\nb<|role|>assistant:",
}
SHORT = {"decode_steps": 0, "paths": [], "effort": "quick"}


@pytest.fixture
def model(made):
    folder = made("qwen3")
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    return folder


def test_every_side_renders_tools_calls_and_variables(runner, write_case, model, engine):
    case = load_case(write_case(model, engine, inputs=INPUTS, **SHORT))
    planned = runner.reference(case, "float32").plan.inputs
    tokenizer = AutoTokenizer.from_pretrained(model)
    assert {each.name: tokenizer.decode(each.ids) for each in planned} == RENDERED
    (result,) = runner.run(case, "float32").engines
    assert result.verdict == "match"
    assert not [gap for gap in result.gaps if gap.stage == "processor"]


def test_a_tool_that_the_engine_rewrites_is_a_divergence(run, model):
    """SGLang adds ``"description": null`` to a tool without one."""
    tools = [{"name": "add", "parameters": {"type": "object"}}]
    result = run(model, "sglang", inputs=[{"messages": HI, "tools": tools}], **SHORT)
    assert (result.verdict, result.first_divergence.code) == ("diverged", "chat-ids")


def test_a_chat_that_the_template_refuses_blames_no_engine(run, model):
    with pytest.raises(BadUsage, match='Input "bad": the chat template cannot render this chat: No system turns'):
        run(model, "hf", inputs=[{"name": "bad", "messages": [{"role": "system", "content": "x"}, *HI]}], **SHORT)


def test_a_data_url_from_a_file_reaches_the_vision_tower(run, tmp_path):
    Image.effect_mandelbrot((56, 56), (-2, -1, 1, 1), 50).convert("RGB").save(tmp_path / "a.jpg")
    parts = [{"type": "image_url", "image_url": {"url": data_url(tmp_path / "a.jpg")}}, {"type": "text", "text": "Hi"}]
    line = {"custom_id": "a", "body": {"model": "m", "messages": [{"role": "user", "content": parts}]}}
    (tmp_path / "batch.jsonl").write_text(json.dumps(line))
    result = run("qwen2_5_vl", "vllm", inputs={"file": "batch.jsonl"}, **SHORT)
    assert result.verdict == "match"
    assert not [gap for gap in result.gaps if "No input has an image" in gap.reason]


def test_two_formats_give_one_result_and_each_says_how_it_was_read(runner, write_case, tmp_path):
    prompts = [f"Grüße, {number}" for number in range(20)]
    (tmp_path / "p.json").write_text(json.dumps([{"instruction": prompt} for prompt in prompts]))
    (tmp_path / "p.csv").write_text("id;prompt\n" + "".join(f"1;{p}\n" for p in prompts), "cp1252", newline="\r\n")
    cases = (load_case(write_case("qwen3", "hf", inputs={"file": file}, **SHORT)) for file in ("p.json", "p.csv"))
    first, second = (runner.run(case, "float32") for case in cases)
    assert first.engines[0].verdict == second.engines[0].verdict == "match"
    assert first.engines[0].coverage == second.engines[0].coverage
    assert [note.rpartition("/")[2] for note in first.notes] == ['p.json: 20 inputs, from "instruction".']
