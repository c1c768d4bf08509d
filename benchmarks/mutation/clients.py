"""Serve the workload through an engine's public API, without difftest's hooks. This runs in its interpreter."""

from __future__ import annotations

import asyncio
import multiprocessing
import os
import tempfile
import traceback
import types
from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import partial
from typing import Any, ClassVar

from benchmarks.mutation.workload import BATCH, CACHE_TOKENS, CONTEXT, STEP_TOKENS, Outputs, Request, Round
from difftest.engines.sglang import cpu as sglang_cpu
from difftest.engines.vllm import cpu as vllm_cpu
from difftest.observe.wrapping import wrap

Pause = Callable[[int], None]
_BLOCK = 16


class Client(ABC):
    """A started engine.

    Once the engine has started, each of its processes calls ``pause`` with its number. The call returns in a fork of
    that process, once for each run. Process 0 is the client's.
    """

    processes: ClassVar[int]
    tokenizer: Any

    @staticmethod
    @abstractmethod
    def preload() -> None:
        """Import the engine, with the CPU route's kernels."""

    @abstractmethod
    def __init__(self, model: str, pause: Pause) -> None: ...

    @abstractmethod
    def send(self, batch: Round) -> Outputs:
        """Return what each client receives. Raise if a request fails, since a user would notice that."""

    def bias(self, request: Request) -> dict[int, float]:
        return {self.tokenizer.convert_tokens_to_ids(token): value for token, value in request.bias.items()}


class Vllm(Client):
    processes = 1

    @staticmethod
    def preload() -> None:
        vllm_cpu.install()
        from vllm.model_executor.models import registry

        registry._run_in_subprocess = lambda function: function()  # a subprocess would import vLLM again

    def __init__(self, model: str, pause: Pause) -> None:
        from vllm import LLM

        llm = LLM(
            model,
            dtype="float32",
            enforce_eager=True,
            max_model_len=CONTEXT,
            max_num_batched_tokens=STEP_TOKENS,
            max_num_seqs=BATCH,
            block_size=_BLOCK,
            num_gpu_blocks_override=CACHE_TOKENS // _BLOCK + 1,  # one block is reserved
            kv_cache_memory_bytes=16 << 20,
            gpu_memory_utilization=0.1,
            use_tqdm_on_load=False,
        )
        self._engine, self.tokenizer = llm.llm_engine, llm.get_tokenizer()
        pause(0)

    def send(self, batch: Round) -> Outputs:
        from vllm.sampling_params import RequestOutputKind, SamplingParams

        outputs: Outputs = {}
        for request in batch.requests:
            sampling = SamplingParams(
                **{"temperature": 0, **request.options},
                max_tokens=request.max_tokens,
                min_tokens=request.min_tokens,
                seed=request.seed,
                logit_bias=self.bias(request) or None,
                logprobs=request.logprobs,
                prompt_logprobs=1 if request.prompt_logprobs else None,
                output_kind=RequestOutputKind.DELTA if batch.stream else RequestOutputKind.FINAL_ONLY,
            )
            self._engine.add_request(request.name, request.prompt, sampling)
            outputs[request.name] = {"tokens": [], "text": "", "logprobs": [], "prompt logprobs": []}
        while self._engine.has_unfinished_requests():
            for result in self._engine.step():
                (chunk,), output = result.outputs, outputs[result.request_id]
                output["tokens"] += chunk.token_ids
                output["text"] += chunk.text
                output["logprobs"] += map(self._row, chunk.logprobs or ())
                output["prompt logprobs"] += map(self._row, result.prompt_logprobs or ())
                if result.finished:
                    output["finish"] = [chunk.finish_reason, chunk.stop_reason]
        return _finished(outputs)

    @staticmethod
    def _row(row: Any) -> dict[int, list[Any]]:
        return {int(token): [float(entry.logprob), entry.decoded_token] for token, entry in (row or {}).items()}


class Sglang(Client):
    processes = 3

    @staticmethod
    def preload() -> None:
        sglang_cpu.install()
        from sglang.srt.entrypoints import engine

        # A spawned process would import SGLang again, without the mutant.
        fork = multiprocessing.get_context("fork")
        engine.mp = types.SimpleNamespace(Process=fork.Process, Pipe=fork.Pipe, set_start_method=lambda *_, **__: None)

    def __init__(self, model: str, pause: Pause) -> None:
        from sglang.srt.entrypoints.engine import Engine
        from sglang.srt.managers.detokenizer_manager import DetokenizerManager
        from sglang.srt.managers.scheduler import Scheduler

        pause = _reopening_sockets(pause)
        wrap(Scheduler, "run_event_loop", partial(_event_loop, partial(pause, 1)))
        wrap(DetokenizerManager, "event_loop", partial(_event_loop, partial(pause, 2)))
        os.environ["SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE"] = f"file://{tempfile.mkdtemp()}/store"
        self._engine = Engine(
            model_path=model,
            dtype="float32",
            disable_cuda_graph=True,
            context_length=CONTEXT,
            chunked_prefill_size=STEP_TOKENS,
            max_running_requests=BATCH,
            max_total_tokens=CACHE_TOKENS,
            random_seed=0,  # a seed for each request needs a kernel that the CPU route lacks
            sleep_on_idle=True,
            # A round then reaches the scheduler in one message, so every run has the same steps.
            enable_tokenizer_batch_encode=True,
            **sglang_cpu.engine_args("float32", 1),
        )
        self.tokenizer = self._engine.tokenizer_manager.tokenizer
        pause(0)
        self._engine.loop = asyncio.new_event_loop()
        asyncio.set_event_loop(self._engine.loop)

    def send(self, batch: Round) -> Outputs:
        requests = batch.requests
        results = self._engine.generate(
            [request.prompt for request in requests],
            [self._sampling(request) for request in requests],
            return_logprob=[request.logprobs is not None for request in requests],
            top_logprobs_num=[request.logprobs or 0 for request in requests],
            logprob_start_len=[0 if request.prompt_logprobs else -1 for request in requests],
            stream=batch.stream,
        )
        outputs: Outputs = {request.name: {"text": ""} for request in requests}
        for number, result in enumerate(results):
            output, meta = outputs[requests[result["index"] if batch.stream else number].name], result["meta_info"]
            output["text"] += result["text"][len(output["text"]) :]  # each chunk repeats the text so far
            if reason := meta["finish_reason"]:
                output["tokens"], output["whole text"] = list(result["output_ids"]), result["text"]
                output["finish"] = [reason["type"], reason.get("matched")]
                output["usage"] = [meta["prompt_tokens"], meta["completion_tokens"]]
                for key, part in (("logprobs", "output"), ("prompt logprobs", "input")):
                    output[key] = [meta.get(f"{part}_token_logprobs"), meta.get(f"{part}_top_logprobs")]
        return _finished(outputs)

    def _sampling(self, request: Request) -> dict[str, Any]:
        return {
            "temperature": 0,
            **request.options,
            "max_new_tokens": request.max_tokens,
            "min_new_tokens": request.min_tokens,
            "logit_bias": {str(token): value for token, value in self.bias(request).items()} or None,
        }


def _event_loop(pause: Callable[[], None], original: Callable[..., None], manager: Any) -> None:
    """Run a process's event loop, and exit when it fails. SGLang would signal the paused process, and so end it."""
    pause()
    try:
        original(manager)
    except Exception:
        traceback.print_exc()
    finally:
        os._exit(1)


def _reopening_sockets(pause: Pause) -> Pause:
    """Return a `pause` that closes the process's ZeroMQ sockets and opens them again, since none survives a fork."""
    import zmq

    opened: list[tuple[int, Any, int, Callable[..., Any], str]] = []

    def note(original: Callable[..., Any], socket: Any, address: str) -> Any:
        opened.append((os.getpid(), socket, socket.type, original, address))
        return original(socket, address)

    def reopening(number: int) -> None:
        ours = [entry[1:] for entry in opened if entry[0] == os.getpid()]
        for socket, *_ in ours:
            socket.close(linger=0)
        pause(number)
        context = zmq.Context()
        for socket, kind, attach, address in ours:
            socket.__init__(context, kind)  # in place, because many objects hold the socket
            socket.setsockopt(zmq.RECONNECT_IVL, 5)
            attach(socket, address)

    for name in ("bind", "connect"):
        wrap(zmq.Socket, name, note)
    return reopening


def _finished(outputs: Outputs) -> Outputs:
    for name, output in outputs.items():
        if (reason := output.get("finish", [None])[0]) not in ("stop", "length"):
            raise RuntimeError(f'The request "{name}" ended with the finish reason {reason}.')
    return outputs


CLIENTS: dict[str, type[Client]] = {"vllm": Vllm, "sglang": Sglang}
