"""Start SGLang and send it requests."""

from __future__ import annotations

import asyncio
import importlib.metadata
import inspect
import os
import re
import tempfile
from collections.abc import Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from difftest.cpu import on_cpu_route
from difftest.engines import arrival
from difftest.engines.base import (
    Request,
    SupportsServed,
    chat_request,
    check_arguments,
    data_url,
    data_urls,
    describe_processor,
    forced_tokens,
    has_vendor_platform,
    preload_dependencies,
    preload_modules,
)
from difftest.engines.frames import FrameWatch
from difftest.engines.pooling import Tokenized
from difftest.engines.sglang import cpu, forking, parallel, plugin, pressure, server, video
from difftest.engines.sglang.arguments import engine_arguments
from difftest.engines.sglang.pooling import SglangPooler
from difftest.engines.sglang.reload import SglangUpdater
from difftest.engines.sglang.sampling import SglangSampling
from difftest.engines.sglang.workarounds import decode_jpeg_on_cpu
from difftest.observe.wrapping import private_api, wrapped
from difftest.registry import SERVER_VARIABLE, WATCH_VARIABLE
from difftest.trace.capture import Launch
from difftest.trace.plan import EngineLimits, PlannedInput, ProcessorSetup
from difftest.trace.video import Frames

_LANGUAGE = re.compile(r"<\|startoftranscript\|><\|([a-z]{2,3})\|>")
_FEATURES = {"AUDIO": "input_features", "VIDEO": "pixel_values_videos"}


class SglangAdapter(SupportsServed):
    distribution = "sglang"
    serves_lora = True

    @classmethod
    def environment(cls, *, gpu: bool, fork: bool) -> dict[str, str]:
        upstream_cpu_build = os.environ.get("SGLANG_USE_CPU_ENGINE") == "1"
        as_shipped = gpu or upstream_cpu_build or has_vendor_platform("sglang.srt.platforms")
        return {
            "SGLANG_HOST_IP": "127.0.0.1",
            "HOST_IP": "127.0.0.1",
            "SGLANG_PYSPY_DUMP_BEFORE_CRASH": "0",
            "SGLANG_CUDA_COREDUMP_BEFORE_CRASH": "0",
            **({} if as_shipped else cpu.ENVIRONMENT),
        }

    @classmethod
    def preload(cls) -> None:
        plugin.register()
        preload_modules("sglang.srt.entrypoints.openai.serving_chat", "sglang.srt.dllm.algorithm.base")
        if WATCH_VARIABLE in os.environ:
            # SGLang imports every model file. Each run does that anew, so that an edit to one needs no new worker.
            preload_dependencies("sglang.srt.models.registry", but_not="sglang.srt.models")
        elif on_cpu_route():
            importlib.import_module(f"{cpu.__name__}.patches").import_model_files()
        if SERVER_VARIABLE in os.environ:
            server.preload()
        forking.install()

    @classmethod
    def architectures(cls) -> list[str]:
        entries = (re.findall(r"^EntryClass\s*=\s*(\[[^\]]*|\w+)", text, re.M) for text in _model_sources())
        return [name for found in entries for name in re.findall(r"\w+", " ".join(found))]

    @classmethod
    def implements(cls, architecture: str) -> bool:
        sources = _model_sources()
        return not sources or any(re.search(rf"^class {re.escape(architecture)}\b", text, re.M) for text in sources)

    def __init__(self, launch: Launch) -> None:
        if (unreadable := plugin.register()) and (launch.patch or not launch.served):
            raise unreadable
        from sglang.srt.entrypoints.engine import Engine
        from sglang.srt.server_args import ServerArgs

        check_arguments("sglang", launch.args, inspect.signature(ServerArgs).parameters)
        if launch.parallel.data > 1 and (unreadable := parallel.stay_on_loopback()):
            raise unreadable
        os.environ.pop("DUMPER_SERVER_PORT", None)  # it would listen on every interface
        if allowed := os.environ.get("SGLANG_PLUGINS"):
            os.environ["SGLANG_PLUGINS"] = f"{allowed},difftest,difftest_cpu"
        # A file store, so that torch.distributed listens on no port.
        os.environ["SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE"] = f"file://{tempfile.mkdtemp()}/store"
        decode_jpeg_on_cpu(launch)
        if "video" in launch.media:
            video.choose_decoder()
        if launch.server is not None:
            server.run(launch, engine_arguments(launch))
        self._engine = Engine(**engine_arguments(launch))
        self._manager, self._parallel = self._engine.tokenizer_manager, launch.parallel
        self._speculates, self._pools = launch.speculation is not None, launch.pooling is not None

    def start_job(self) -> None:
        if self._pools:  # a pooling request takes no cache salt
            self._engine.flush_cache()

    def limits(self) -> EngineLimits:
        settings = self._engine.get_server_info()
        with private_api("the scheduler's limits", "sglang"):
            step = settings["chunked_prefill_size"]
            return EngineLimits(
                page=settings["page_size"] or 1,
                step=step if step and step > 0 else None,
                batch=(settings["max_running_requests"] or 1 << 30) // (settings.get("attn_dp_size") or 1),
                pool=settings["max_total_num_tokens"],
                prefix_cache=not settings["disable_radix_cache"],
                mixes=bool(settings.get("enable_mixed_chunk")),
            )

    def processor_setup(self) -> ProcessorSetup:
        with private_api("the processor", "sglang"):  # Engine exposes neither tokenizer nor processor
            return describe_processor(self._manager.tokenizer, self._manager.processor)

    def token_ids(self, planned: PlannedInput) -> list[int]:
        async def stop(original: Any, tokenized: Any) -> None:
            raise Tokenized(list(tokenized.input_ids))

        try:
            self._send(self._request(planned), stop, max_new_tokens=1)
        except Tokenized as tokenized:
            return list(tokenized.args[0])
        raise AssertionError("the tokenizer manager did not call _send_one_request")

    def video_frames(self, planned: PlannedInput) -> list[Frames]:
        with video.watching(watch := FrameWatch()), watch.over_processor():
            self.token_ids(planned)
        return watch.frames(planned.videos)

    def generate(self, requests: Sequence[Request]) -> None:
        if requests[0].input.media:
            self._engine.loop.run_until_complete(self._generate_with_media(requests))
            return
        if self._parallel.data == 1:
            self._engine.generate(**self._batch(requests))
            return
        replicas = sorted({request.input.replica for request in requests})
        batches = {to: self._batch([r for r in requests if r.input.replica == to]) for to in replicas}
        parallel.generate_on_each(self._engine, batches)

    def _batch(self, requests: Sequence[Request]) -> dict[str, Any]:
        """Return the arguments of `Engine.generate` for text inputs."""
        sampling = [_sampling(request.input) for request in requests]
        for request, parameters in zip(requests, sampling, strict=True) if self._parallel.data > 1 else ():
            parameters["custom_params"] |= arrival.mark(request, requests)
        return {
            "input_ids": [request.input.ids for request in requests],
            "rid": [request.id for request in requests],
            "cache_salt": [request.cache_salt or "" for request in requests],
            "sampling_params": sampling,
            "custom_logit_processor": _forcing(self._speculates),
            "lora_path": adapters if any(adapters := [request.input.adapter for request in requests]) else None,
        }

    async def _generate_with_media(self, requests: Sequence[Request]) -> None:
        """Send each request once the one before has left the processor, and wait for all of them."""
        processed, running = asyncio.Event(), []
        by_id = {request.id: request for request in requests}

        async def spy(original: Any, tokenized: Any) -> Any:
            with private_api("the processor's tensors", "sglang"):
                items = tokenized.mm_inputs.mm_items if tokenized.mm_inputs else []
                by_id[tokenized.rid].keep_media([*map(_tensors_of, items)])
            processed.set()
            return await original(tokenized)

        with self._intercepted(spy):
            for request in requests:
                processed.clear()
                sent = self._manager.generate_request(self._with_media(request, requests), None)
                running.append(task := asyncio.ensure_future(anext(sent)))
                task.add_done_callback(lambda _: processed.set())
                await processed.wait()
                if task.done():
                    task.result()  # the scheduler would wait for a request that was refused
            await asyncio.gather(*running)

    def _with_media(self, request: Request, requests: Sequence[Request]) -> Any:
        generation = self._request(request.input)
        generation.rid, generation.cache_salt = request.id, request.cache_salt
        generation.custom_logit_processor, generation.lora_path = _forcing(self._speculates), request.input.adapter
        for name, replica in parallel.routing(self._parallel, request.input.replica).items():
            setattr(generation, name, replica)
        generation.sampling_params = _sampling(request.input)
        generation.sampling_params["custom_params"] |= arrival.mark(request, requests) if len(requests) > 1 else {}
        # SGLang writes Whisper's decoder prompt itself, and takes only its language from the request.
        if self._manager.model_config.is_encoder_decoder and (language := _LANGUAGE.search(request.input.prompt or "")):
            generation.sampling_params["language"] = language[1]
        return generation

    def serve(self, ids: list[int], steps: int, adapter: str | None = None) -> tuple[list[int], list[float | None]]:
        sampling = {"temperature": 0, "max_new_tokens": steps, "ignore_eos": True}
        result = self._engine.generate(
            input_ids=ids, sampling_params=sampling, return_logprob=True, logprob_start_len=0, lora_path=adapter
        )
        prompt, output = (result["meta_info"][f"{part}_token_logprobs"] for part in ("input", "output"))
        return [row[1] for row in output], [row[0] for row in (*prompt[1:], *output)]

    def serve_image(self, prompt: str, image: str, steps: int) -> tuple[list[int], list[float]]:
        sampling = {"temperature": 0, "max_new_tokens": steps, "ignore_eos": True}
        result = self._engine.generate(prompt, sampling, image_data=data_url(image), return_logprob=True)
        rows = result["meta_info"]["output_token_logprobs"]
        return [row[1] for row in rows], [row[0] for row in rows]

    def pooler(self, launch: Launch) -> SglangPooler:
        return SglangPooler(self._engine)

    def updater(self, launch: Launch) -> SglangUpdater:
        return SglangUpdater(self._engine, launch)

    def sampling(self, launch: Launch, env: list[str]) -> SglangSampling:
        return SglangSampling(self._engine, launch)

    def uses_graphs(self) -> bool:
        settings = self._engine.get_server_info()
        graphs = settings["device"] != "cpu" and not settings.get("disable_cuda_graph")
        return graphs or bool(settings.get("enable_torch_compile"))

    def _request(self, planned: PlannedInput) -> Any:
        from sglang.srt.managers.io_struct import GenerateReqInput

        if not planned.messages:
            media = {f"{kind}_data": urls for kind, urls in data_urls(planned).items()}
            return GenerateReqInput(text=planned.prompt, **media)
        with private_api("the chat rendering", "sglang"):  # only the HTTP server takes a chat
            from sglang.srt.entrypoints.openai.protocol import ChatCompletionRequest
            from sglang.srt.entrypoints.openai.serving_chat import OpenAIServingChat

            convert = OpenAIServingChat(self._manager, self._engine.template_manager)._convert_to_internal_request
        return convert(ChatCompletionRequest(model="difftest", **chat_request(planned)))[0]

    def _send(self, generation: Any, intercept: Any, **sampling: Any) -> None:
        """Send a request as `Engine.generate` does, with `intercept` wrapped around its handover to the scheduler."""
        generation.sampling_params = sampling
        with self._intercepted(intercept):
            self._engine.loop.run_until_complete(anext(self._manager.generate_request(generation, None)))

    def _intercepted(self, intercept: Any) -> AbstractContextManager[None]:
        with private_api("the tokenized request", "sglang"):
            _ = self._manager._send_one_request
        return wrapped(self._manager, "_send_one_request", intercept)


def _model_sources() -> list[str]:
    """Read the model files. The registry would import them, which must not happen before the scheduler is forked."""
    files = Path(str(importlib.metadata.distribution("sglang").locate_file("sglang/srt/models"))).rglob("*.py")
    return [file.read_text(encoding="utf-8") for file in files]


def _tensors_of(item: Any) -> dict[str, Any]:
    """Return the tensors of a multimodal item, by the names that transformers' processors give them."""
    return {_FEATURES.get(item.modality.name, "pixel_values"): item.feature, **item.model_specific_data}


def _sampling(planned: PlannedInput) -> dict[str, Any]:
    forced = forced_tokens(planned)
    custom = {"forced": forced, pressure.ABORT_AFTER: planned.abort_after}
    custom[pressure.RETRACT_AFTER] = 2 if planned.spare_pages else None
    return {"temperature": 0, "max_new_tokens": len(forced), "ignore_eos": True, "custom_params": custom}


def _forcing(speculates: bool = False) -> str:
    from difftest.engines.sglang.hooks import Forcing, ForcingDrafts

    return str((ForcingDrafts if speculates else Forcing).to_str())
