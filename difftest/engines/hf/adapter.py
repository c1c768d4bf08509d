"""The adapter for transformers as an engine under test, for example to compare two of its releases."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from difftest.engines.base import Adapter, Request, describe_processor, preload_modules
from difftest.registry import ENGINES
from difftest.trace.capture import Launch
from difftest.trace.plan import PlannedInput, ProcessorSetup
from difftest.trace.video import Frames


class TransformersAdapter(Adapter):
    distribution = "transformers"
    serves_lora = True

    @classmethod
    def preload(cls) -> None:
        preload_modules(*ENGINES["hf"].preloads)
        preload_modules("transformers.models.auto.processing_auto", "transformers.models.llama.modeling_llama")

    def __init__(self, launch: Launch) -> None:
        from difftest.checkpoint.architecture import parameter_names
        from difftest.checkpoint.files import headers
        from difftest.engines.hf import settings
        from difftest.engines.hf.loading import Frontend, load_model
        from difftest.engines.hf.lora import PeftAdapters
        from difftest.observe.alignment import TensorOwners
        from difftest.observe.caches import CacheLayout
        from difftest.observe.probe import Probe

        self._probe, self._multimodal = Probe(0, settings.read), bool(launch.media)
        self._frontend = Frontend(launch.model, launch.trust_remote_code)
        self._model, _ = load_model(launch.model, launch.dtype, launch.trust_remote_code, launch.args)
        with self._probe.loading(self._model, "transformers"):
            tensors = headers(Path(launch.model)) or self._model.state_dict()
            self._probe.tensor_owners = TensorOwners(parameter_names(self._model, tensors))
        self._lora = PeftAdapters(launch.adapters)
        self._lora.attach(self._model)
        layout = CacheLayout()
        layout.backend = self._model.config._attn_implementation
        self._probe.ready(self._model.device.type, None, lambda: layout)

    def processor_setup(self) -> ProcessorSetup:
        return describe_processor(self._frontend.tokenizer, self._frontend.processor if self._multimodal else None)

    def token_ids(self, planned: PlannedInput) -> list[int]:
        from difftest.engines.hf import encoding

        return encoding.token_ids(planned, self._frontend, self._multimodal)

    def video_frames(self, planned: PlannedInput) -> list[Frames]:
        return [replace(video.reference, indices=video.used) for video in planned.frames]

    def generate(self, requests: Sequence[Request]) -> None:
        from difftest.engines.hf import encoding

        for request in requests:
            ids, encoded = request.input.ids, {}
            if request.input.media:
                encoded = encoding.with_media(request.input, self._frontend)
                request.keep_media([encoded])
                ids = encoded["input_ids"][0].tolist()
            with self._lora.using(request.input.adapter):
                self._run(request.id, ids, request.input.decode_ids or [], encoded)

    def _run(self, request: str, prompt: list[int], decode: list[int], encoded: dict[str, Any]) -> None:
        from difftest.engines.hf import cache, encoding

        output = self._step(request, prompt, len(prompt), encoding.model_inputs(prompt, encoded, self._model))
        for position, token in enumerate(decode, len(prompt)):
            output = self._step(
                request, [token], position + 1, cache.decode_inputs(self._model, output, token, position)
            )

    def _step(self, request: str, ids: list[int], end: int, inputs: dict[str, Any]) -> Any:
        import torch

        from difftest.engines.hf import cache
        from difftest.observe.caches import CacheRead
        from difftest.observe.probe import Scheduled

        reads: list[CacheRead] = []

        def seen(layer: int, rows: dict[str, torch.Tensor]) -> None:
            reads.extend(CacheRead(layer, kind, values) for kind, values in rows.items())

        def everything(index: int) -> Iterator[CacheRead]:
            yield from reads
            states = cache.states(cache.cache_of(output), self._model.config.get_text_config().num_hidden_layers)
            yield from (CacheRead(layer, kind, state, rows=False) for layer, kind, state in states)

        watch = cache.RowWatch(seen)
        self._probe.begin([Scheduled(request, end, ids, slot=0)])
        with self._probe.flushing(), torch.no_grad(), watch.over(self._model):
            output = self._model(**inputs)
            self._probe.record_caches(everything)
            self._probe.record_logits(lambda rows: output["logits"][0, rows])
        self._probe.end()
        return output
