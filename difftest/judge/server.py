"""Judge a server's replies: the ids of its prompts, its sampling defaults, its parsers and its streams."""

from __future__ import annotations

import json
import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from difftest.findings import Code, Finding, Gap, Stage
from difftest.judge import lora_inputs, text_diff
from difftest.judge.evidence import Evidence, Outcome
from difftest.judge.processor import first_difference
from difftest.trace.server import Message, ServerExchange, ServerOptions, ServerReply, ServerRequest, ToolCall

_LISTED, _QUOTED = 4, 300
_COUNTED = "The server gives no token ids, so only the number of tokens in each prompt was compared."


def judge_prompts(evidence: Evidence) -> Outcome:
    if (exchange := evidence.server) is None:
        return Outcome()
    outcome, found = Outcome(gaps=[gap for gap in exchange.gaps if gap.stage is Stage.PROCESSOR]), []
    for request in exchange.requests:
        if (reply := request.reply) is None or _is_fault(reply):
            continue
        if reply.error or not (reply.prompt_ids or reply.prompt_tokens):
            why = reply.error or "Its reply has neither token ids nor a count."
            outcome.gaps.append(Gap(stage=Stage.PROCESSOR, reason=f'The server did not take "{request.name}". {why}'))
            continue
        outcome.compared += 1
        outcome.gaps += [] if reply.prompt_ids else [Gap(stage=Stage.PROCESSOR, reason=_COUNTED)]
        # The processor stage has already judged the ids that the engine gives without its server.
        known = reply.prompt_ids and reply.prompt_ids == evidence.processed.ids.get(request.name)
        if not known and not _is_right(reply, request.ids):
            found.append(_prompt_finding(request, reply))
    outcome.findings = _one_of_each(found)
    return outcome


def judge_replies(evidence: Evidence) -> Outcome:
    if (exchange := evidence.server) is None:
        return Outcome()
    outcome, found = Outcome(gaps=[gap for gap in exchange.gaps if gap.stage is not Stage.PROCESSOR]), []
    for request in (request for request in exchange.requests if request.reply is not None):
        reply = request.reply
        assert reply is not None
        if _is_fault(reply):
            found.append(_finding(Code.REPLY, request, f"The server fails on a valid request. {reply.error}"))
        elif reply.received is not None and (request.defaults or request.parameters or request.adapter):
            outcome.compared += 1
            found += _wrong_parameters(request, reply)
        elif request.forced and _unforced(request) is None:
            outcome.compared += 2
            if _taken_for_reasoning(request, reply):
                reason = "The reasoning parser takes a reply for reasoning, and the chat template cannot end that."
                outcome.gaps.append(
                    Gap(stage=Stage.OUTPUT, reason=f'{reason} "{request.name}" was compared only with its stream.')
                )
                request = replace(request, expected=None)
            found += _wrong_messages(request, reply, exchange.options)
    outcome.findings = _one_of_each(found)
    return outcome


def required(evidence: Evidence, compared: int) -> str | None:
    """Return why the server's part falls short of a match, or None."""
    if (exchange := evidence.server) is None:
        return None
    if exchange.failure:
        return f"The server was not checked. {exchange.failure}"
    return next(filter(None, _unchecked(exchange)), None)


def _unchecked(exchange: ServerExchange) -> Iterator[str | None]:
    for request in exchange.requests if exchange.options.forces else ():
        if (reply := request.reply) is None or _is_fault(reply):
            continue
        if reply.error:
            yield f'The server refuses "{request.name}". {reply.error}'
        elif reply.received is None:
            yield f'difftest cannot see what the server makes of "{request.name}".'
        elif request.forced:
            yield _unforced(request)
    if exchange.options.forces and not any(request.reply for request in exchange.requests):
        yield "The server was not checked, since it could be sent no request. The gaps say why."


def _is_fault(reply: ServerReply) -> bool:
    """Return whether the server failed on a request that it had already accepted and passed to its engine."""
    return reply.error is not None and reply.received is not None and reply.status != 0


def _unforced(request: ServerRequest) -> str | None:
    reply, forced = request.reply, request.forced
    if reply is not None and reply.tokens and "stop" in request.body:
        forced = forced[: len(reply.tokens)]
    if reply is None or reply.error or (reply.tokens or forced)[: len(forced)] != forced:
        return f'difftest could not force the reply to "{request.name}".'
    return None


def _is_right(reply: ServerReply, choices: list[list[int]]) -> bool:
    return reply.prompt_ids in choices if reply.prompt_ids else reply.prompt_tokens in [*map(len, choices)]


def _prompt_finding(request: ServerRequest, reply: ServerReply) -> Finding:
    what, ids = "chat" if "messages" in request.body else "prompt", request.ids[0]
    at = first_difference(reply.prompt_ids, ids) if reply.prompt_ids else None
    lengths = f"{len(reply.prompt_ids or ()) or reply.prompt_tokens} tokens against the reference's {len(ids)}"
    lines = [f"The server gives the model different tokens for the {what}: {lengths}."]
    if reply.prompt_text is not None and reply.prompt_text != request.text:
        lines.append(f'Input "{request.name}", from position {at} (- the reference, + the server):')
        lines += text_diff.diff(request.text, reply.prompt_text)
    elif reply.prompt_ids:
        theirs, ours = reply.prompt_ids[at:][:_LISTED], ids[at:][:_LISTED]
        lines.append(f'Input "{request.name}": from position {at} it has {theirs}, and the reference {ours}.')
    else:
        lines.append(f'Input "{request.name}". The server gives only the count.')
    finding = replace(
        _finding(Code.CHAT_IDS if what == "chat" else Code.TOKEN_IDS, request, ""),
        stage=Stage.PROCESSOR,
        position=at,
        quotes_input=True,
    )
    if request.file_ids and _is_right(reply, [request.file_ids]):
        lines.append("tokenizer.json sides with the server: transformers' tokenizer departs from that file.")
        finding = replace(finding, severity="warning", at_fault="reference", file="tokenizer.json")
    return replace(finding, message="\n".join(lines))


def _wrong_parameters(request: ServerRequest, reply: ServerReply) -> Iterator[Finding]:
    assert reply.received is not None
    if request.adapter != reply.received.adapter:
        asked, served = lora_inputs.named(request.adapter), lora_inputs.named(reply.received.adapter)
        yield _finding(Code.REPLY, request, f"A request for {asked} goes to {served}.")
    ours, theirs = _effective(request.defaults or request.parameters), _effective(reply.received.sampling)
    wrong = [name for name in ours if not math.isclose(ours[name], theirs.get(name, ours[name]), abs_tol=1e-6)]
    values = ", ".join(f"{name} {theirs[name]:g} for {ours[name]:g}" for name in wrong)
    if request.parameters and wrong:
        message = f"The server does not pass on the parameters of a request: {values}."
        yield replace(_finding(Code.SAMPLING_PARAMETERS, request, message), key=wrong[0])
    elif wrong:
        message = f"A chat that gives no sampling parameters does not get the defaults: {values}."
        yield replace(_finding(Code.SAMPLING_DEFAULTS, request, message), file="generation_config.json", key=wrong[0])


def _effective(sampling: dict[str, float]) -> dict[str, float]:
    """Return the parameters that have an effect. The engines write greedy decoding, and no top-k, in their own ways."""
    if not sampling:
        return {}
    if sampling["temperature"] == 0 or sampling["top_k"] == 1:
        return {"temperature": 0} | {name: value for name, value in sampling.items() if name.endswith("_penalty")}
    return sampling | {"top_k": max(0, sampling["top_k"])}


def _taken_for_reasoning(request: ServerRequest, reply: ServerReply) -> bool:
    """Return whether the parser, by design, waits for an end of reasoning that the template does not render."""
    unrendered = (
        request.expected is not None and not request.expected.reasoning and not request.body.get("chat_template_kwargs")
    )
    return unrendered and bool(reply.message.reasoning.strip()) and not reply.message.content.strip()


def _wrong_messages(request: ServerRequest, whole: ServerReply, options: ServerOptions) -> Iterator[Finding]:
    forced = f"The forced reply, as the chat template renders it: {_quoted(request.forced_text)}"
    ends = request.limit > len(request.forced)
    finish = "tool_calls" if whole.message.tool_calls else "stop" if ends else "length"
    if "stop" in request.body:
        forced += f"\nThe request has the stop string {_quoted(request.body['stop'][0])}."
    wrong = [*_differences(request.expected, whole.message, request.markup)] if request.expected else []
    if any(stop in whole.message.content for stop in request.body.get("stop", ())):
        wrong = [(Code.STOPPING, f"goes on past a stop string: {_quoted(whole.message.content)}.")]
    for code, problem in wrong[:1]:
        parser = {Code.TOOL_CALL: options.tool_parser, Code.REASONING: options.reasoning_parser}.get(code)
        who = f'The {"tool" if code is Code.TOOL_CALL else "reasoning"} parser "{parser}"' if parser else "The server"
        finding = _finding(code, request, f"{who} {problem}\n{forced}")
        if parser and not (whole.message.tool_calls if code is Code.TOOL_CALL else whole.message.reasoning):
            advice = "Either the parser is wrong, or it is not the one for this chat template."
            finding = replace(finding, at_fault="unknown", message=f"{finding.message}\n{advice}")
        # A reasoning parser goes by the prompt, which may already have ended the reasoning.
        yield replace(finding, consequence=code is Code.REASONING and not _is_right(whole, request.ids))
    if wrong:
        return
    if len(whole.tokens or ()) > len(request.forced):
        end = "the end token" if ends else "max_tokens"
        yield _finding(Code.STOPPING, request, f"The server goes on after {end}.\n{forced}")
    elif whole.finish_reason != finish:
        yield _finding(
            Code.FINISH_REASON, request, f'The server\'s finish_reason is "{whole.finish_reason}", not "{finish}".'
        )
    elif "stop" not in request.body and whole.completion_tokens not in (None, len(request.forced)):
        counts = f"{whole.completion_tokens} completion tokens, and there are {len(request.forced)}"
        yield _finding(Code.REPLY, request, f"The server's usage counts {counts}.")
    if (stream := request.streamed) is None:
        return
    problems = [problem for _, problem in _differences(whole.message, stream.message, "")]
    problems = [f"fails. {stream.error}"] if stream.error else problems
    if stream.finish_reason != whole.finish_reason:
        problems.append(f'ends with "{stream.finish_reason}", not "{whole.finish_reason}".')
    for problem in problems[:1]:
        yield _finding(Code.STREAM, request, f"Unlike its whole reply, the server's stream {problem}\n{forced}")


def _differences(expected: Message, got: Message, markup: str) -> Iterator[tuple[Code, str]]:
    """Yield how two messages differ. Parsers may strip the white space around a part, so that does not count."""
    if got.reasoning.strip() != expected.reasoning.strip():
        yield Code.REASONING, f"gives the reasoning {_quoted(got.reasoning)}, not {_quoted(expected.reasoning)}."
    if len(got.tool_calls) != len(expected.tool_calls):
        yield Code.TOOL_CALL, f"gives {len(got.tool_calls)} tool calls, not {len(expected.tool_calls)}."
    for ours, theirs in zip(expected.tool_calls, got.tool_calls, strict=False):
        yield from ((Code.TOOL_CALL, problem) for problem in _wrong_call(ours, theirs))
    if len({call.id for call in got.tool_calls if call.id}) < len(got.tool_calls):
        yield Code.TOOL_CALL, "does not give each tool call an id of its own."
    if got.content.strip() not in (expected.content.strip(), (markup + expected.content).strip()):
        code = Code.TOOL_CALL if expected.tool_calls else Code.TEXT
        if expected.reasoning and (not expected.tool_calls or expected.reasoning.strip() in got.content):
            code = Code.REASONING
        yield code, f"gives the content {_quoted(got.content)}, not {_quoted(expected.content)}."


def _wrong_call(expected: ToolCall, got: ToolCall) -> Iterator[str]:
    if got.name != expected.name:
        yield f"calls {_quoted(got.name)}, not {_quoted(expected.name)}."
    ours, theirs = _arguments(expected), _arguments(got)
    if ours is None or theirs is None:
        yield from [f"gives arguments that are not a JSON object: {_quoted(got.arguments)}."] * (ours != theirs)
        return
    for name in ours | theirs:
        if name not in theirs or name not in ours:
            yield f'{"loses" if name in ours else "adds"} the argument "{name}" of {got.name}.'
        elif _quoted(ours[name]) != _quoted(theirs[name]):  # as JSON, since Python takes true for 1
            yield f'gives {_quoted(theirs[name])} for the argument "{name}" of {got.name}, not {_quoted(ours[name])}.'


def _arguments(call: ToolCall) -> dict[str, Any] | None:
    try:
        arguments = json.loads(call.arguments)
    except ValueError:
        return None
    return arguments if isinstance(arguments, dict) else None


def _quoted(value: Any) -> str:
    text = json.dumps(value, ensure_ascii=False)
    return text[:_QUOTED] + "..." * (len(text) > _QUOTED)


def _finding(code: Code, request: ServerRequest, message: str) -> Finding:
    return Finding(code=code, at_fault="engine", stage=Stage.OUTPUT, input=request.name, message=message)


def _one_of_each(findings: list[Finding]) -> list[Finding]:
    """Return the first finding of each code and severity, with the names of the other requests that show it."""
    alike: dict[tuple[str, str, bool], list[Finding]] = {}
    for finding in findings:
        alike.setdefault((finding.code, finding.severity, finding.consequence), []).append(finding)
    merged = []
    for first, *others in alike.values():
        names = ", ".join(f'"{other.input}"' for other in others[:_LISTED])
        more = f" and {len(others) - _LISTED} more" * (len(others) > _LISTED)
        merged.append(replace(first, message=f"{first.message}\nIt also shows in {names}{more}.") if others else first)
    return merged
