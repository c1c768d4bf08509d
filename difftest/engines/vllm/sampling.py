"""Send the output stage's requests to vLLM."""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any, Literal

from difftest.engines.sampling import SamplingClient, refuse_other_samplers, token_ids
from difftest.observe.wrapping import private_api, wrap
from difftest.trace.capture import Launch
from difftest.trace.sampling import Chunk, Completion, Logprob, OutputRequest, Reply, Rules, Sampling

_LOGPROBS: dict[str, Literal["raw", "filtered"]] = {"raw_logprobs": "raw", "processed_logprobs": "filtered"}
_KINDS = {None: "FINAL_ONLY", "delta": "DELTA", "cumulative": "CUMULATIVE"}
_ONE_PROCESS = "VLLM_ENABLE_V1_MULTIPROCESSING"


class VllmSampling(SamplingClient):
    def __init__(self, llm: Any, render: Callable[[dict[str, Any]], Any], launch: Launch, env: list[str]) -> None:
        refuse_other_samplers(launch.args, "watermark", "logits_processors", "sharded_sampling")
        self._engine, self._render = llm.llm_engine, render
        self._sent: dict[str, tuple[OutputRequest, Reply]] = {}
        self._scheduling = self._engine.vllm_config.scheduler_config
        self._chunk = self._scheduling.long_prefill_token_threshold
        model = self._engine.model_config
        # Only a scheduler in this process reads this config object. A recurrent state needs chunks of whole pages.
        self._sets_chunk = (
            hasattr(self._engine, "model_executor")
            and self._scheduling.enable_chunked_prefill
            and not (model.is_hybrid or model.is_attention_free)
        )
        if _ONE_PROCESS not in env:
            _serialise_parameters(self._engine.engine_core)

    def rules(self) -> Rules:
        from vllm import SamplingParams
        from vllm.v1.worker.gpu.sample import sampler

        model, tokenizer = self._engine.model_config, self._engine.tokenizer
        end = tokenizer and tokenizer.eos_token_id
        lacking = [name for name in vars(Sampling()) if name not in SamplingParams.__struct_fields__]
        return Rules(
            logprobs=_LOGPROBS.get(model.logprobs_mode),
            end_tokens=[*token_ids(end), *token_ids(model.try_get_generation_config().get("eos_token_id"))],
            unnamed_end_token=end,
            reads_end_tokens=model.generation_config in ("auto", "vllm") and not model.hf_overrides,
            context=model.max_model_len,
            masked_tokens=token_ids(getattr(model, "masked_token_ids", None)),
            streams_each_token=self._scheduling.stream_interval == 1
            and not self._engine.vllm_config.speculative_config,
            has_text=tokenizer is not None,
            shows_distribution=hasattr(sampler, "gumbel_sample"),
            sets_chunk=self._sets_chunk,
            unsupported=lacking + (["stop", "bad_words"] if tokenizer is None else []),
        )

    def send(self, request_id: str, request: OutputRequest) -> Reply:
        from vllm.exceptions import VLLMValidationError
        from vllm.sampling_params import RequestOutputKind, SamplingParams

        given = request.sampling.changed() | {"max_tokens": request.sampling.max_tokens}
        if bias := request.sampling.logit_bias:
            given["logit_bias"] = {int(token): value for token, value in bias.items()}
        if self._sets_chunk:
            self._scheduling.long_prefill_token_threshold = request.chunk or self._chunk
        reply = Reply()
        try:
            parameters = SamplingParams(**given, output_kind=RequestOutputKind[_KINDS[request.stream]])
            prompt = self._render({"prompt_token_ids": list(request.ids), "cache_salt": request_id})
            self._engine.add_request(request_id, prompt, parameters)
        except (VLLMValidationError, ValueError) as error:
            reply.state, reply.refusal = "refused", str(error)
        self._sent[request_id] = request, reply
        return reply

    def poll(self) -> bool:
        for output in self._engine.step() if self._engine.has_unfinished_requests() else ():
            # A client stops reading at the output that is marked as finished.
            if (sent := self._sent.get(output.request_id)) and sent[1].state == "running":
                _take(output, *sent)
        return True

    def preempt(self) -> None:
        self._engine.reset_prefix_cache(reset_running_requests=True)


def _serialise_parameters(client: Any) -> None:
    """Pass each request's parameters through the encoding in which vLLM sends them to its engine core's process.

    difftest runs the core in this process, which is not vLLM's default. Decoding rebuilds the fields that
    `SamplingParams` derives from others, so without it the scheduler would not get what it gets from users.
    """
    from vllm import SamplingParams

    with private_api("the engine core's client", "vllm"):  # no argument keeps the encoding within one process
        from vllm.v1.engine.core_client import InprocClient
        from vllm.v1.serial_utils import MsgpackDecoder, MsgpackEncoder

    def add_request(original: Any, request: Any) -> Any:
        sent = copy.copy(request)
        sent.sampling_params = decoder.decode(encoder.encode(request.sampling_params))
        return original(sent)

    if isinstance(client, InprocClient):
        encoder, decoder = MsgpackEncoder(), MsgpackDecoder(SamplingParams)
        wrap(client, "add_request", add_request)


def _take(output: Any, request: OutputRequest, reply: Reply) -> None:
    """Add one `RequestOutput` to the reply."""
    reply.prompt_tokens = len(output.prompt_token_ids)
    if output.prompt_logprobs:
        reply.prompt_logprobs = [*map(_entries, output.prompt_logprobs)]
    for part in output.outputs:
        found = (completion for completion in reply.completions if request.stream and completion.index == part.index)
        if (completion := next(found, None)) is None:
            name = f"{part.index}_{output.request_id}" if request.sampling.n > 1 else output.request_id
            reply.completions.append(completion := Completion(id=name, index=part.index))
        if request.stream != "delta":
            completion.tokens, completion.text, completion.logprobs = [], "", None
        completion.tokens += part.token_ids
        completion.text += part.text
        if part.logprobs is not None:
            completion.logprobs = [*(completion.logprobs or ()), *map(_entries, part.logprobs)]
        completion.cumulative_logprob = part.cumulative_logprob
        completion.finish_reason, completion.stop_reason = part.finish_reason, part.stop_reason
        if request.stream:
            done = part.finish_reason is not None
            completion.chunks.append(Chunk(text=completion.text, tokens=len(completion.tokens), finished=done))
    if output.finished:
        reply.state = "finished"


def _entries(position: Any) -> list[Logprob]:
    return [
        Logprob(token=token, value=entry.logprob, rank=entry.rank, text=entry.decoded_token)
        for token, entry in (position or {}).items()
    ]
