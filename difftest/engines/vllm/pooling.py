"""Pooling models in vLLM: the arguments, and requests through `LLM.encode` and `LLM.score`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from difftest.engines.pooling import Pooler, Tokenized
from difftest.engines.request import Request
from difftest.observe.wrapping import private_api, wrapped
from difftest.trace.capture import Launch
from difftest.trace.plan import PlannedInput

_TO_THE_LIMIT = {"truncate_prompt_tokens": -1}


def fitted(arguments: dict[str, Any], launch: Launch) -> dict[str, Any]:
    """Return difftest's arguments for a pooling model. vLLM decides itself whether that can use a prefix cache."""
    if (pooling := launch.pooling) is None:
        return arguments
    left_out = {"enable_trace_replay", *(["enable_prefix_caching"] if launch.prefix_cache else [])}
    if not pooling.causal and launch.max_length == pooling.limit:  # it must find the limit in the checkpoint
        left_out.add("max_model_len")
    return {name: value for name, value in arguments.items() if name not in left_out} | {"runner": "pooling"}


class VllmPooler(Pooler):
    def __init__(self, llm: Any, launch: Launch) -> None:
        per_token = launch.pooling is not None and launch.pooling.per_token
        self._llm, self._task = (
            llm,
            "embed" if launch.task == "embed" else "token_classify" if per_token else "classify",
        )

    def token_ids(self, planned: PlannedInput) -> list[int]:
        def stop(original: Any, request_id: str, prompt: Any, *args: Any, **kwargs: Any) -> None:
            raise Tokenized(list(prompt["prompt_token_ids"]))

        try:
            with wrapped(self._llm.llm_engine, "add_request", stop):
                self._send([planned.pair or planned.prompt], tokenization_kwargs=dict(_TO_THE_LIMIT))
        except Tokenized as tokenized:
            return list(tokenized.args[0])
        raise AssertionError("vLLM did not call add_request")

    def pool(self, requests: Sequence[Request]) -> list[Any]:
        ours, theirs = iter(requests), dict[str, str]()

        def add_request(original: Any, request_id: str, *args: Any, **kwargs: Any) -> Any:
            theirs[(request := next(ours)).id] = request_id
            return original(request.id, *args, **kwargs)

        def step(original: Any) -> Any:
            for output in (outputs := original()):
                output.request_id = theirs[output.request_id]
            return outputs

        with private_api("a pooling request's id", "vllm"):  # `LLM.encode` takes none
            engine = self._llm.llm_engine
            _ = engine.add_request, engine.step
        # Truncation has code of its own for token types. A batch asks for it and a lone pair does not, so both run.
        options = {"tokenization_kwargs": dict(_TO_THE_LIMIT)} if requests[0].input.pair and len(requests) > 1 else {}
        with wrapped(engine, "add_request", add_request), wrapped(engine, "step", step):
            return self._send([request.input.pair or _ids(request) for request in requests], **options)

    def _send(self, prompts: list[Any], **options: Any) -> list[Any]:
        if isinstance(prompts[0], list):
            results = self._llm.score(*map(list, zip(*prompts, strict=True)), use_tqdm=False, **options)
            return [result.outputs.score for result in results]
        results = self._llm.encode(prompts, pooling_task=self._task, use_tqdm=False, **options)
        return [result.outputs.data for result in results]


def _ids(request: Request) -> dict[str, Any]:
    return {"prompt_token_ids": request.input.ids} | ({"cache_salt": request.cache_salt} if request.cache_salt else {})
