"""Pooling models in SGLang: the arguments, and requests as `Engine.encode` and `Engine.rerank` send them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from difftest.engines.pooling import Pooler, Tokenized
from difftest.engines.request import Request
from difftest.observe.wrapping import private_api, wrapped
from difftest.trace.capture import Launch
from difftest.trace.plan import PlannedInput


def fitted(arguments: dict[str, Any], launch: Launch) -> dict[str, Any]:
    """Return difftest's arguments for a pooling model. SGLang decides itself whether that can use a prefix cache."""
    if launch.pooling is None:
        return arguments
    left_out = {"enable_custom_logit_processor", *(["disable_radix_cache"] if launch.prefix_cache else [])}
    return {name: value for name, value in arguments.items() if name not in left_out} | {"is_embedding": True}


class SglangPooler(Pooler):
    def __init__(self, engine: Any) -> None:
        self._engine, self._manager = engine, engine.tokenizer_manager

    def token_ids(self, planned: PlannedInput) -> list[int]:
        async def stop(original: Any, tokenized: Any) -> None:
            raise Tokenized(list(tokenized.input_ids))

        with private_api("the tokenized request", "sglang"):
            _ = self._manager._send_one_request
        try:
            with wrapped(self._manager, "_send_one_request", stop):
                self._send(
                    text=[planned.pair] if planned.pair else planned.prompt, is_cross_encoder_request=bool(planned.pair)
                )
        except Tokenized as tokenized:
            return list(tokenized.args[0])
        raise AssertionError("the tokenizer manager did not call _send_one_request")

    def pool(self, requests: Sequence[Request]) -> list[Any]:
        ids = [request.id for request in requests]
        if requests[0].input.pair:
            results = self._send(
                text=[request.input.pair for request in requests], is_cross_encoder_request=True, rid=ids
            )
        else:
            results = self._send(input_ids=[request.input.ids for request in requests], rid=ids)
        return [result["embedding"] for result in results]

    def _send(self, **fields: Any) -> Any:
        with private_api("a pooling request", "sglang"):  # `Engine.rerank` takes no request id
            from sglang.srt.managers.io_struct import EmbeddingReqInput

        return self._engine.loop.run_until_complete(
            anext(self._manager.generate_request(EmbeddingReqInput(**fields), None))
        )
