"""Check that the chat template compiles and renders, and that all copies of it agree."""

from __future__ import annotations

from typing import Any

from transformers.utils import chat_template_utils

from difftest.checkpoint.architecture import first_line
from difftest.checkpoint.check.context import Context
from difftest.checkpoint.check.result import CheckResult
from difftest.checkpoint.check.tokenizer import SETTINGS, special_token
from difftest.checkpoint.contents import Contents
from difftest.errors import stop_if_exhausted
from difftest.findings import Code

_JINJA_FILE = "chat_template.jinja"
_QUESTION = "Where is the harbour?"


def check_template(context: Context, result: CheckResult) -> None:
    found = templates(context.contents)
    if not found:
        return
    result.checked += 1
    file, template = next(iter(found.items()))
    place = {"file": file, "key": None if file == _JINJA_FILE else "chat_template"}
    if conflicting := [other for other, text in found.items() if text.strip() != template.strip()]:
        message = f"{file} and {conflicting[0]} hold different chat templates. Which is used depends on the loader."
        result.warning(Code.TEMPLATE_CONFLICT, message, **place)
    try:
        # transformers adds its own tags and filters to Jinja's sandbox, and offers no public way to only compile.
        compiled = chat_template_utils._compile_jinja_template(template)
    except Exception as error:
        if not hasattr(error, "lineno"):
            raise
        message = f"The chat template in {file} does not compile: line {error.lineno}: {error}"
        result.error(Code.INVALID_TEMPLATE, message, **place)
        return
    if problem := _rendering_problem(compiled, context.contents):
        result.warning(Code.INVALID_TEMPLATE, f"Given one user message, the chat template in {file} {problem}", **place)


def templates(contents: Contents) -> dict[str, str]:
    """Return the default chat template of each file that has one, in transformers' order of preference."""
    found = {_JINJA_FILE: contents.text(_JINJA_FILE)} if _JINJA_FILE in contents.files else {}
    for file in ("chat_template.json", SETTINGS, "processor_config.json"):
        template = contents.json(file).get("chat_template")
        if isinstance(template, list):
            template = next((each.get("template") for each in template if each.get("name") == "default"), None)
        if isinstance(template, str):
            found[file] = template
    return found


def _rendering_problem(compiled: Any, contents: Contents) -> str | None:
    tokens = {role: special_token(contents, role) or "" for role in ("bos_token", "eos_token", "pad_token")}
    problems = []
    for content in (_QUESTION, [{"type": "text", "text": _QUESTION}]):
        try:
            text = compiled.render(
                messages=[{"role": "user", "content": content}], add_generation_prompt=True, **tokens
            )
        except Exception as error:  # a template may raise anything
            stop_if_exhausted(error)
            problems.append(f"fails: {first_line(error)}")
            continue
        if _QUESTION in text:
            return None
        problems.append("leaves the message out.")
    return problems[0]
