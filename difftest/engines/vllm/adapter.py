"""Start vLLM and send it requests."""

from __future__ import annotations

import dataclasses
import importlib.metadata
import inspect
import logging.config
import os
import re
import sys
from collections.abc import Sequence
from typing import Any

from difftest.engines import arrival
from difftest.engines.base import (
    Request,
    SupportsServed,
    chat_request,
    check_arguments,
    data_urls,
    describe_processor,
    forced_tokens,
    has_vendor_platform,
    preload_modules,
)
from difftest.engines.frames import FrameWatch
from difftest.engines.vllm import cpu, lora, parallel, plugin, pressure, server, video
from difftest.engines.vllm.arguments import VISION_CHUNK, engine_arguments
from difftest.engines.vllm.pooling import VllmPooler
from difftest.engines.vllm.reload import VllmUpdater
from difftest.engines.vllm.sampling import VllmSampling
from difftest.errors import CouldNotTest, MissingExtra
from difftest.observe.wrapping import private_api, wrap, wrapped
from difftest.registry import SERVER_VARIABLE
from difftest.trace.capture import Launch
from difftest.trace.plan import EngineLimits, PlannedInput, ProcessorSetup
from difftest.trace.video import Frames


class VllmAdapter(SupportsServed):
    distribution = "vllm"
    serves_lora = True

    @classmethod
    def environment(cls, *, gpu: bool, fork: bool) -> dict[str, str]:
        upstream_cpu_build = sys.platform == "darwin" or "cpu" in importlib.metadata.version("vllm")
        as_shipped = gpu or upstream_cpu_build or has_vendor_platform("vllm.platform_plugins")
        return {
            "VLLM_NO_USAGE_STATS": "1",
            "VLLM_HOST_IP": "127.0.0.1",
            "VLLM_ENABLE_V1_MULTIPROCESSING": "0" if fork else "1",
            "VLLM_WORKER_MULTIPROC_METHOD": "fork" if fork else "spawn",
            **({} if as_shipped else cpu.ENVIRONMENT),
        }

    @classmethod
    def preload(cls) -> None:
        plugin.register()
        preload_modules(
            "vllm.entrypoints.llm",
            "vllm.entrypoints.common.cli_args",
            "vllm.model_executor.models.transformers",
            "vllm.model_executor.layers.quantization.online.base",
        )
        if SERVER_VARIABLE in os.environ:
            server.preload()
        _inspect_models_in_process()
        _configure_logging_quickly()

    @classmethod
    def architectures(cls) -> list[str]:
        plugin.register()
        from vllm import ModelRegistry

        return list(ModelRegistry.get_supported_archs())

    @classmethod
    def implements(cls, architecture: str) -> bool:
        # vLLM puts a pooler on any model that it has for generation.
        known = cls.architectures()
        return architecture in known or re.sub(r"(For\w+|Model)$", "ForCausalLM", architecture) in known

    def __init__(self, launch: Launch) -> None:
        if (unreadable := plugin.register()) and (launch.patch or not launch.served):
            raise unreadable
        from vllm import LLM, EngineArgs

        if allowed := os.environ.get("VLLM_PLUGINS"):
            os.environ["VLLM_PLUGINS"] = f"{allowed},difftest,difftest_cpu"
        known = {*inspect.signature(LLM).parameters, *(field.name for field in dataclasses.fields(EngineArgs))}
        check_arguments("vllm", launch.args, known)
        if not launch.args.get("enforce_eager", True) and not launch.served:
            raise CouldNotTest("Hooks do not run in CUDA graphs. Remove enforce_eager from args and use --served.")
        if launch.server is not None:
            server.run(launch, engine_arguments(launch))
        self._llm = parallel.start(engine_arguments(launch))
        self._has_run_media, self._replicas = False, launch.parallel.data
        self._lora = lora.requests(launch)
        for adapter in filter(None, self._lora.values()):  # as the server does, so that a refusal comes at the start
            self._llm.llm_engine.add_lora(adapter)

    def limits(self) -> EngineLimits:
        with private_api("the scheduler's limits", "vllm"):  # no public call returns the resolved values
            config = self._llm.llm_engine.vllm_config
            cache, scheduler = config.cache_config, config.scheduler_config
            step = scheduler.long_prefill_token_threshold or scheduler.max_num_batched_tokens
            return EngineLimits(
                page=max(cache.block_size, getattr(cache, "cache_hit_alignment_tokens", None) or 0),
                step=step if scheduler.enable_chunked_prefill else None,
                chunks_alone=not scheduler.long_prefill_token_threshold,
                batch=scheduler.max_num_seqs,
                prefix_cache=bool(cache.enable_prefix_caching),
                mixes=True,
                drafts=config.speculative_config.num_speculative_tokens if config.speculative_config else 0,
            )

    def start_job(self) -> None:
        if self._has_run_media:
            self._llm.reset_mm_cache()
            self._llm.llm_engine.reset_encoder_cache()

    def processor_setup(self) -> ProcessorSetup:
        with private_api("the processor", "vllm"):  # the public API exposes only the tokenizer
            renderer = self._llm.renderer
            processor = renderer.mm_processor and renderer.mm_processor.info.get_hf_processor()
            return describe_processor(renderer.tokenizer, processor)

    def token_ids(self, planned: PlannedInput) -> list[int]:
        return list(self._render(planned)["prompt_token_ids"])

    def video_frames(self, planned: PlannedInput) -> list[Frames]:
        self._has_run_media = True
        self.start_job()
        with video.watching(watch := FrameWatch()), watch.over_processor():
            self._render(planned)
        return watch.frames(planned.videos)

    def generate(self, requests: Sequence[Request]) -> None:
        from vllm import SamplingParams

        engine = self._llm.llm_engine  # `LLM.generate` takes no request id
        for request in requests:
            forced = forced_tokens(request.input)
            sampling = SamplingParams(
                temperature=0, max_tokens=len(forced), ignore_eos=True, detokenize=False, trace_decode_token_ids=forced
            )
            if request.input.spare_pages:
                sampling.extra_args = {pressure.SPARE_PAGES: request.input.spare_pages}
            if self._replicas > 1:
                sampling.extra_args = (sampling.extra_args or {}) | arrival.mark(request, requests)
            parallel.route(self._llm, request.input.replica)
            engine.add_request(
                request.id, self._prompt(request), sampling, lora_request=self._lora[request.input.adapter]
            )
        parallel.route(self._llm, 0)
        aborts = {request.id: request.input.abort_after for request in requests}
        while engine.has_unfinished_requests():
            for output in engine.step():
                if len(output.outputs[0].token_ids) == aborts.get(output.request_id) and not output.finished:
                    engine.abort_request([output.request_id])

    def _prompt(self, request: Request) -> Any:
        if not request.input.media:
            salt = {"cache_salt": request.cache_salt} if request.cache_salt else {}
            return self._render_text({"prompt_token_ids": request.input.ids, **salt})
        self._has_run_media = True
        if request.input.audio:
            _require_audio_decoder(data_urls(request.input)["audio"][0])
        rendered = self._render(request.input)
        with private_api("the processor's tensors", "vllm"):  # no public call returns them
            prompt = rendered.get("decoder_prompt", rendered)
            items = [item.get_data() for items in prompt["mm_kwargs"].values() for item in items if item is not None]
        request.keep_media(items)
        prompt["cache_salt"] = request.cache_salt
        return rendered

    def serve(self, ids: list[int], steps: int, adapter: str | None = None) -> tuple[list[int], list[float | None]]:
        from vllm import SamplingParams

        sampling = SamplingParams(
            temperature=0, max_tokens=steps, ignore_eos=True, detokenize=False, logprobs=0, prompt_logprobs=0
        )
        (result,) = self._llm.generate(
            {"prompt_token_ids": ids}, sampling, use_tqdm=False, lora_request=self._lora[adapter]
        )
        tokens = list(result.outputs[0].token_ids)
        rows = zip([*ids, *tokens], [*result.prompt_logprobs, *result.outputs[0].logprobs], strict=True)
        return tokens, [row[token].logprob if row else None for token, row in rows][1:]

    def serve_image(self, prompt: str, image: str, steps: int) -> tuple[list[int], list[float]]:
        from vllm import SamplingParams

        sampling = SamplingParams(temperature=0, max_tokens=steps, ignore_eos=True, detokenize=False, logprobs=0)
        request = {"prompt": prompt, **self._media(PlannedInput(name="image", images=[image]))}
        (output,) = self._llm.generate(request, sampling, use_tqdm=False)[0].outputs
        return list(output.token_ids), [
            row[t].logprob for t, row in zip(output.token_ids, output.logprobs, strict=True)
        ]

    def pooler(self, launch: Launch) -> VllmPooler:
        return VllmPooler(self._llm, launch)

    def updater(self, launch: Launch) -> VllmUpdater:
        def forget_media() -> None:
            self._has_run_media = False  # else the next job would clear a cache that the update left stale

        return VllmUpdater(self._llm, forget_media)

    def sampling(self, launch: Launch, env: list[str]) -> VllmSampling:
        return VllmSampling(self._llm, self._render_text, launch, env)

    def uses_graphs(self) -> bool:
        config = self._llm.llm_engine.vllm_config.compilation_config
        return bool(config.mode) or config.cudagraph_mode.name != "NONE"

    def _render(self, planned: PlannedInput) -> Any:
        if planned.messages:
            chat = chat_request(planned)
            with private_api("the chat rendering", "vllm"):  # `LLM.chat` gives the ids only after generating
                render = self._llm._preprocess_chat
            return render([chat.pop("messages")], **chat)[0]
        if planned.audio and self._llm.llm_engine.model_config.is_encoder_decoder:
            encoder = {"prompt": "", **self._media(planned)}
            return self._render_text({"encoder_prompt": encoder, "decoder_prompt": planned.prompt})
        return self._render_text({"prompt": planned.prompt, **self._media(planned)})

    def _media(self, planned: PlannedInput) -> dict[str, Any]:
        if not planned.media:
            return {}
        from vllm.multimodal import utils

        options = self._llm.llm_engine.model_config.multimodal_config.media_io_kwargs
        data = {
            kind: [getattr(utils, f"fetch_{kind}")(url, options.get(kind)) for url in urls]
            for kind, urls in data_urls(planned).items()
        }
        with private_api("the model's modalities", "vllm"):  # a chat is converted for the model; a prompt is not
            processor = self._llm.renderer.mm_processor  # without one, vLLM refuses the request itself
            chunks = processor is not None and VISION_CHUNK in processor.info.supported_mm_limits
        if chunks and "image" in data:
            data[VISION_CHUNK] = [{"type": "image", "image": image} for image in data.pop("image")]
        return {"multi_modal_data": data}

    def _render_text(self, prompt: dict[str, Any]) -> Any:
        with private_api("the prompt rendering", "vllm"):  # `LLM.generate` gives the ids only after generating
            render = self._llm._preprocess_cmpl
        return render([prompt])[0]


def _require_audio_decoder(url: str) -> None:
    """Raise `MissingExtra` if vLLM has no decoder for this file. A chat would report that as a bad request."""
    from vllm.multimodal.utils import fetch_audio

    try:
        fetch_audio(url)
    except ImportError as error:
        raise MissingExtra.of(f"vLLM's environment has no audio decoder ({error}).", "soundfile>=0.13") from error


def _configure_logging_quickly() -> None:
    """Clear the loggers' caches once when vLLM configures logging. Python does it again for each of 400 loggers."""

    def clearing_once(original: Any, /, *args: Any) -> None:
        with wrapped(logging.root.manager, "_clear_cache", lambda original: None):
            original(*args)
        logging.root.setLevel(logging.root.level)

    if hasattr(logging.config, "_handle_existing_loggers") and hasattr(logging.root.manager, "_clear_cache"):
        wrap(logging.config, "_handle_existing_loggers", clearing_once)


def _inspect_models_in_process() -> None:
    """Make vLLM inspect model classes in this process. Its subprocess keeps CUDA out, but costs a second import."""
    from vllm.model_executor.models import registry

    if hasattr(registry, "_run_in_subprocess"):
        registry._run_in_subprocess = lambda function: function()
