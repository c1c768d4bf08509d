"""Send the output stage's requests to SGLang."""

from __future__ import annotations

import asyncio
import time
from functools import partial
from typing import Any

from difftest.engines.sampling import SamplingClient, refuse_other_samplers, token_ids
from difftest.engines.sglang import parallel
from difftest.observe.wrapping import private_api, wrap
from difftest.trace.capture import Launch
from difftest.trace.sampling import Chunk, Completion, Logprob, OutputRequest, Reply, Rules

_RENAMED = {
    "max_tokens": "max_new_tokens",
    "min_tokens": "min_new_tokens",
    "seed": "sampling_seed",
    "include_stop_str_in_output": "no_stop_trim",
}
_UNSUPPORTED = ["allowed_token_ids", "bad_words"]
_OF_THE_REQUEST = ("logprobs", "logprob_token_ids", "prompt_logprobs")
_POLL_SECONDS, _PING_SECONDS = 0.02, 0.5
_QUESTIONS_FOR_A_PING = 5
_NO_MIN_P = "SGLang refuses min_p under speculative decoding, so requests with it were not sent."
_NO_SEEDS = "SGLang ignores seeds under speculative decoding, unless enable_deterministic_inference is set."


class SglangSampling(SamplingClient):
    def __init__(self, engine: Any, launch: Launch) -> None:
        from sglang.srt.managers.io_struct import GenerateReqInput

        refuse_other_samplers(launch.args, "watermark", "rl_on_policy", "dllm")
        self._engine, self._manager, self._args = engine, engine.tokenizer_manager, launch.args
        self._send = partial(engine.async_generate, **parallel.routing(launch.parallel, 0))
        self._speculates = launch.speculation is not None
        self._tasks: set[asyncio.Task[None]] = set()
        self._ping: asyncio.Task[Any] | None = None
        self._heard, self._questions = time.monotonic(), 0
        with private_api("the ids of a request's samples", "sglang"):  # they are random, and known only from the reply
            wrap(GenerateReqInput, "regenerate_rid", _extend_id)

    def rules(self) -> Rules:
        from sglang.srt.layers import sampler

        with private_api("the end tokens and the longest request", "sglang"):  # Engine exposes neither
            tokenizer = self._manager.tokenizer
            longest = self._manager.max_req_input_len
            ends = token_ids(self._manager.model_config.hf_eos_token_id)
        for name in ("eos_token_id", "additional_stop_token_ids"):
            ends += token_ids(getattr(tokenizer, name, None))
        seeds = not self._speculates or bool(self._args.get("enable_deterministic_inference"))
        return Rules(
            order=["counts", "repetition", "bias"],
            penalises_prompt=False,
            renormalises=False,
            top_p_resolution=0.0,
            logprobs="penalised" if getattr(sampler, "SGLANG_RETURN_ORIGINAL_LOGPROB", False) else "tempered",
            end_tokens=ends,
            reads_end_tokens="json_model_override_args" not in self._args,
            ignores_stop_tokens=True,
            delays_stop_strings=False,
            earliest_stop_string=False,
            longest=longest,
            streams_each_token=False,  # it merges the parts that a client has not read yet
            has_text=tokenizer is not None,
            unsupported=_UNSUPPORTED
            + (["stop", "min_tokens"] if tokenizer is None else [])
            + ["min_p"] * self._speculates,
            keeps_seeds=seeds,
            gaps=[_NO_MIN_P] * self._speculates + [_NO_SEEDS] * (not seeds),
        )

    def send(self, request_id: str, request: OutputRequest) -> Reply:
        reply = Reply()
        self._tasks.add(self._engine.loop.create_task(self._generate(request_id, request, reply)))
        return reply

    def poll(self) -> bool:
        done, self._tasks = self._engine.loop.run_until_complete(
            asyncio.wait(self._tasks, timeout=_POLL_SECONDS, return_when=asyncio.FIRST_COMPLETED)
        )
        for task in done:
            task.result()
        if done:
            self._heard = time.monotonic()
        return time.monotonic() - self._heard > _PING_SECONDS and self._answers()

    def _answers(self) -> bool:
        """Return whether the scheduler, which is another process, has shown that it is taking turns.

        The reply to a new request shows that best, since it takes the same way as the others. If every slot is held,
        only a question about its state gets through, and the other replies are given longer to arrive.
        """
        self._heard = time.monotonic()
        if self._ping is None:
            ping = self._send(input_ids=[3], sampling_params={"max_new_tokens": 1, "temperature": 0})
            self._ping = self._engine.loop.create_task(ping)
            return False
        if self._ping.done():
            self._ping = None
            return True
        self._engine.get_server_info()
        self._questions += 1
        return self._questions % _QUESTIONS_FOR_A_PING == 0

    def preempt(self) -> None:
        with private_api("the retraction of requests", "sglang"):  # only the HTTP server exposes it
            from sglang.srt.managers.io_struct import ContinueGenerationReqInput, PauseGenerationReqInput

            pause = self._manager.pause_generation(PauseGenerationReqInput(mode="retract"))
            resume = self._manager.continue_generation(ContinueGenerationReqInput())
        self._engine.loop.run_until_complete(pause)
        self._engine.loop.run_until_complete(resume)

    async def _generate(self, request_id: str, request: OutputRequest, reply: Reply) -> None:
        deltas = bool(request.stream and self._args.get("incremental_streaming_output"))
        try:
            result = await self._send(rid=request_id, cache_salt=request_id, **_arguments(request))
            if request.stream:
                async for part in result:
                    _take(part, part.get("index", 0), request, reply, deltas=deltas)
            else:
                for index, part in enumerate(result if isinstance(result, list) else [result]):
                    _take(part, index, request, reply, deltas=False)
            reply.state = "finished"
        except ValueError as error:
            reply.state, reply.refusal = "refused", str(error)


def _extend_id(original: Any, request: Any) -> Any:
    earlier, new = request.rid, original(request)
    if isinstance(new, str):
        request.rid = f"{earlier}_{new}"
    return request.rid


def _arguments(request: OutputRequest) -> dict[str, Any]:
    sampling = request.sampling
    # Every parameter is given, so that the server's defaults do not fill any in.
    given = {name: value for name, value in vars(sampling).items() if name not in (*_UNSUPPORTED, *_OF_THE_REQUEST)}
    parameters = {_RENAMED.get(name, name): value for name, value in given.items() if value not in (None, [], {})}
    wanted = [count for count in (sampling.logprobs, sampling.prompt_logprobs) if count is not None]
    return {
        "input_ids": list(request.ids),
        "sampling_params": parameters | {"top_k": sampling.top_k or -1},
        "stream": request.stream is not None,
        "return_logprob": bool(wanted or sampling.logprob_token_ids),
        "logprob_start_len": None if sampling.prompt_logprobs is None else 0,
        "top_logprobs_num": max(wanted, default=0),
        "token_ids_logprob": sampling.logprob_token_ids or None,
    }


def _take(part: dict[str, Any], index: int, request: OutputRequest, reply: Reply, *, deltas: bool) -> None:
    """Add one of the engine's outputs to the reply."""
    info, sampling = part["meta_info"], request.sampling
    if (completion := next((known for known in reply.completions if known.index == index), None)) is None:
        reply.completions.append(completion := Completion(id=info["id"], index=index))
    if not deltas:
        completion.tokens, completion.text, completion.logprobs = [], "", None
    completion.tokens += part["output_ids"]
    completion.text += part.get("text") or ""
    # One number serves both the prompt and the output, so the one that asked for fewer gets a surplus.
    surplus = (sampling.prompt_logprobs or 0) - (sampling.logprobs or 0)
    if "output_token_logprobs" in info:
        completion.logprobs = [*(completion.logprobs or ()), *_positions(info, "output", max(0, surplus))]
    if any(prompt := _positions(info, "input", max(0, -surplus))) or (prompt and sampling.prompt_logprobs is not None):
        reply.prompt_logprobs = prompt
    reason = info.get("finish_reason") or {}
    completion.finish_reason, completion.stop_reason = reason.get("type"), reason.get("matched")
    completion.counted, reply.prompt_tokens = info.get("completion_tokens"), info.get("prompt_tokens")
    if request.stream:
        completion.chunks.append(Chunk(text=completion.text, tokens=len(completion.tokens), finished=bool(reason)))


def _positions(info: dict[str, Any], side: str, surplus: int) -> list[list[Logprob]]:
    def others(kind: str, position: int) -> list[Any]:
        rows = info.get(f"{side}_{kind}_logprobs") or ()
        return list(rows[position] or ()) if position < len(rows) else []

    found = []
    for position, own in enumerate(info.get(f"{side}_token_logprobs") or ()):
        top = others("top", position)
        ranked = [(entry, rank) for rank, entry in enumerate(top[: len(top) - surplus], start=1)]
        entries = [(own, None), *ranked, *((entry, None) for entry in others("token_ids", position))]
        found.append([Logprob(token=e[1], value=e[0], rank=rank) for e, rank in entries if e[0] is not None])
    return found
