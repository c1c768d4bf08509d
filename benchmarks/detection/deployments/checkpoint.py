"""Give a tiny checkpoint what a served chat model has: tools and reasoning in its template, and sampling defaults."""

from __future__ import annotations

import json
from pathlib import Path

PARSERS = {
    "vllm": "--enable-auto-tool-choice --tool-call-parser hermes --reasoning-parser qwen3",
    "sglang": "--tool-call-parser qwen --reasoning-parser qwen3",
}
"""The options with which each engine parses the replies of `TEMPLATE`."""
TEMPLATE = """\
{%- if tools %}<|role|>system
{% for tool in tools %}{{ tool | tojson }}{% endfor %}{{ eos_token }}{% endif %}
{%- for message in messages %}<|role|>{{ message.role }}
{% if message.reasoning_content %}<think>
{{ message.reasoning_content }}
</think>

{% elif message.role == 'assistant' and enable_thinking is false %}<think></think>
{% endif %}
{%- if message.content is string %}{{ message.content }}
{%- else %}{% for part in message.content %}{{ part.text }}{% endfor %}{% endif %}
{%- for call in message.tool_calls or [] %}{{ '' if loop.first else '
' }}<tool_call>
{"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments | tojson }}}
</tool_call>{% endfor %}{{ eos_token }}
{%- endfor %}
{%- if add_generation_prompt %}<|role|>assistant
{% if enable_thinking is false %}<think></think>
{% endif %}{% endif %}"""
DEFAULTS = {"do_sample": True, "temperature": 0.6, "top_k": 20, "top_p": 0.95}
_MARKERS = ("<think>", "</think>", "<tool_call>", "</tool_call>")


def make_chat_model(folder: Path) -> Path:
    """Edit the checkpoint in `folder`. The markers become tokens, in place of the tokenizer's last merges."""
    (folder / "chat_template.jinja").write_text(TEMPLATE, encoding="utf-8")
    tokenizer = json.loads((folder / "tokenizer.json").read_bytes())
    vocabulary, flags = tokenizer["model"]["vocab"], ("single_word", "lstrip", "rstrip", "normalized", "special")
    for marker in _MARKERS:
        vocabulary[marker] = vocabulary.pop("".join(tokenizer["model"]["merges"].pop()))
        tokenizer["added_tokens"].append({"id": vocabulary[marker], "content": marker, **dict.fromkeys(flags, False)})
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer), encoding="utf-8")
    generation = json.loads((folder / "generation_config.json").read_bytes()) | DEFAULTS
    generation.pop("_from_model_config", None)
    (folder / "generation_config.json").write_text(json.dumps(generation), encoding="utf-8")
    return folder
