"""Report an SGLang scheduler's work to the probe. SGLang's public hooks do not cover loading, rows or caches."""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from sglang.srt.sampling.custom_logit_processor import CustomLogitProcessor

from difftest.engines.base import cpu_substitutes
from difftest.engines.sglang import dp_attention, lora, parallel, pressure, quantised, reload, settings
from difftest.engines.sglang.cache import Caches
from difftest.engines.sglang.speculation import ScriptedDrafts, trees_of
from difftest.errors import CouldNotTest, Unreadable
from difftest.observe import crash
from difftest.observe.drafter import DrafterTrace
from difftest.observe.probe import Probe, Router, Scheduled
from difftest.observe.sampler import SamplerTap, is_output_request, sampled_rows
from difftest.observe.wrapping import private_api, wrap, wrapped

_runners: list[_Steps] = []


class Forcing(CustomLogitProcessor):
    """A logit processor that forces each request's planned tokens.

    It does not declare support for uncommitted ids, so the scheduler waits for each step and the length of `output_ids`
    is the step number.
    """

    def __call__(self, logits: torch.Tensor, params: list[dict[str, Any]]) -> torch.Tensor:
        for row, request in zip(logits, params, strict=True):
            forced = request["forced"]
            row.fill_(-torch.inf)
            row[forced[min(len(request["__req__"].output_ids), len(forced) - 1)]] = 0
        return logits


class ForcingDrafts(CustomLogitProcessor):
    """`Forcing` for speculative decoding. It counts the drafts above a row, so that SGLang can accept several."""

    supports_uncommitted_output_ids = True

    def __call__(self, logits: torch.Tensor, params: list[dict[str, Any]]) -> torch.Tensor:
        from sglang.srt.sampling.custom_logit_processor import output_ids_with_uncommitted

        logits.fill_(-torch.inf)
        for row, request in zip(logits, params, strict=True):
            forced, step = request["forced"], len(output_ids_with_uncommitted(request["__req__"], request))
            row[forced[min(step, len(forced) - 1)]] = 0
        return logits


def install() -> None:
    with private_api("the scheduler", "sglang"):
        from sglang.srt.managers.scheduler import Scheduler
        from sglang.srt.model_executor.model_runner import ModelRunner

        wrap(Scheduler, "__init__", _start_scheduler)
        wrap(Scheduler, "run_event_loop", crash.reporting)
        wrap(ModelRunner, "load_model", _load_model)
    pressure.install()


def _start_scheduler(original: Any, *args: Any, **kwargs: Any) -> None:
    with crash.reported():
        original(*args, **kwargs)
        for steps in _runners:
            steps.ready()


def _load_model(original: Any, runner: Any) -> None:
    with private_api("the loader", "sglang"):
        from sglang.srt.model_loader.loader import DefaultModelLoader

        _ = DefaultModelLoader.load_weights_only
    if runner.is_draft_worker and not _runners:
        return original(runner)
    if runner.is_draft_worker:
        with wrapped(DefaultModelLoader, "load_weights_only", _runners[-1].load_drafter):
            return original(runner)
    probe = Probe(parallel.own_rank(), settings.read, streams := dp_attention.Streams(_residual_stream))

    def load_weights(original: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
        with probe.loading(model, _implementation(model)):
            return original(model, *args, **kwargs)

    with wrapped(DefaultModelLoader, "load_weights_only", load_weights):
        original(runner)
    if probe.model is None:  # another loader was used, and it has already repacked the weights
        with probe.loading(runner.model, _implementation(runner.model)):
            pass
    reload.install(probe)
    if not probe.launch.served:
        with private_api("the model runner", "sglang"):
            _runners.append(_Steps(probe, runner))
            if parallel.attention_replicas(probe.launch) > 1:
                dp_attention.install(probe, streams)
    return None


def _implementation(model: Any) -> str:
    return "transformers" if type(model).__module__.endswith(".transformers") else "native"


def _residual_stream(output: Any, arguments: Iterable[Any]) -> torch.Tensor | None:
    """Return the residual stream after a block, if SGLang keeps it in one of the block's arguments."""
    stream = next((s for value in arguments if (s := getattr(value, "residual_stream", None)) is not None), None)
    if stream is None:
        return None
    try:
        return stream.snapshot(output)  # may run a collective, which is safe because every rank gets here
    except (NotImplementedError, RuntimeError, AttributeError) as error:
        raise Unreadable(f"SGLang does not expose its residual stream here ({error}).") from error


def _head_alone(
    processor: Any, head: Any, like: torch.Tensor, original: Any, ids: Any, _: Any, batch: Any, **more: Any
) -> Any:
    """Stand in for the model's forward pass, with hidden states of zero."""
    return processor(ids, like.new_zeros(len(ids), *like.shape[1:]), head, batch)


class _Steps:
    """The hooks on the model runner that report each step to the probe."""

    def __init__(self, probe: Probe, runner: Any) -> None:
        from sglang.srt.layers.logits_processor import LogitsProcessor
        from sglang.srt.layers.moe.topk import TopK

        self._probe, self._runner = probe, runner
        probe.activations = quantised.activations
        self._caches: Caches | None = None
        sizes = probe.launch.parallel
        self._samples = sizes.place(probe.rank).stage == sizes.pipeline - 1 and probe.launch.pooling is None
        self._shares_steps = parallel.attention_replicas(probe.launch) > 1
        self._sampler = SamplerTap(probe.root, probe.rank, sizes.sampling_rank)
        self._head_alone: Any = None
        """A forward pass that skips the layers, once the model has run on a CPU."""
        wrap(runner, "forward", self._forward)
        self._drafter = DrafterTrace(probe)
        if not runner.spec_algorithm.is_none():
            ScriptedDrafts(probe, runner, self._sampler)
        if self._samples:
            wrap(runner, "forward", self._forward_for_output)
        for name, module in probe.model.named_modules():
            if isinstance(module, TopK):
                probe.routers.append(Router(name, module, "forward", lambda out: getattr(out, "topk_ids", None)))
            elif hasattr(module, "moe_runner_config") and hasattr(module, "dispatcher"):
                probe.experts[name] = partial(parallel.expert_slots, module)
            elif isinstance(module, LogitsProcessor) and not self._shares_steps:
                module.register_forward_pre_hook(self._before_logits, with_kwargs=True)

    def load_drafter(self, original: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
        with self._drafter.loading(model):
            return original(model, *args, **kwargs)

    def ready(self) -> None:
        self._drafter.write()
        lora.install(self._probe, self._runner)
        substitutes = cpu_substitutes(__package__, self._probe.model)
        self._caches = self._probe.ready(str(self._runner.device), substitutes, lambda: Caches(self._runner))

    def _forward(self, original: Any, batch: Any, *args: Any, **kwargs: Any) -> Any:
        probe = self._probe
        probe.begin(self._scheduled(batch))
        if (step := probe.step) is None:
            return original(batch, *args, **kwargs)
        try:
            if self._shares_steps:
                dp_attention.begin(probe, batch)
            probe.record_positions(getattr(batch, "mrope_positions", None))
            if (before := self._caches) is not None:
                probe.record_committed_states(lambda index: before.committed(batch.req_pool_indices[index]))
            result = original(batch, *args, **kwargs)
            if getattr(result, "can_run_graph", False):
                raise CouldNotTest("Hooks do not run in CUDA graphs. Remove their settings from args and use --served.")
            if (caches := self._caches) is not None:
                slots, frames = batch.req_pool_indices, batch.encoder_lens_cpu or [0] * len(step.spans)
                probe.record_caches(lambda n: caches.read(slots[n], step.spans[n], probe.wants_layer, frames[n]))
            if self._samples:
                probe.record_sampled(result.logits_output.next_token_logits)
            return result
        finally:
            probe.end()

    def _forward_for_output(self, original: Any, batch: Any, *args: Any, **kwargs: Any) -> Any:
        if not any(map(is_output_request, batch.rids or ())):
            return original(batch, *args, **kwargs)
        rows = [row for s in self._scheduled(batch) for row in sampled_rows(s.request, s.end, s.ids, s.parents)]
        with self._sampler.step(rows), ExitStack() as stack:
            if self._head_alone is not None and not self._sampler.needs_model(batch.rids):
                stack.enter_context(wrapped(self._probe.model, "forward", self._head_alone))
            result = original(batch, *args, **kwargs)
            self._sampler.logits(result.logits_output.next_token_logits)
        return result

    def _scheduled(self, batch: Any) -> list[Scheduled]:
        with private_api("a step's rows", "sglang"):
            if not batch.rids or batch.forward_mode.is_idle():
                return []
            if batch.forward_mode.is_target_verify():  # its `seq_lens` leave the drafts out
                drafts = batch.input_ids.view(-1, batch.spec_info.draft_token_num).tolist()
                each = batch.rids, batch.seq_lens.tolist(), drafts, batch.req_pool_indices.tolist()
                return [
                    Scheduled(name, start + len(tokens), tokens, slot, tree)
                    for name, start, tokens, slot, tree in zip(*each, trees_of(batch.spec_info), strict=False)
                ]
            counts = [1] * len(batch.rids) if batch.forward_mode.is_decode() else batch.extend_seq_lens_cpu
            vocabulary = self._runner.model_config.vocab_size  # image tokens hold the image's hash, far above this
            ids = iter(token if 0 <= token < vocabulary else -1 for token in batch.input_ids.tolist())
            requests = zip(batch.rids, batch.seq_lens.tolist(), counts, batch.req_pool_indices.tolist(), strict=False)
            return [
                Scheduled(name, end, [next(ids) for _ in range(count)], slot) for name, end, count, slot in requests
            ]

    def _before_logits(self, processor: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        from sglang.srt.layers.logits_processor import LogitsMetadata

        given = dict(zip(("input_ids", "hidden_states", "lm_head", "logits_metadata"), args, strict=False)) | kwargs
        skippable = "lm_head" in given and not self._runner.spec_algorithm.is_eagle3()  # it reads the inner layers
        if skippable and torch.is_tensor(hidden := given.get("hidden_states")) and hidden.is_cpu:
            self._head_alone = partial(_head_alone, processor, given["lm_head"], hidden[:0].clone())

        def logits(selected: torch.Tensor) -> torch.Tensor:
            with private_api("the logits", "sglang"):  # the public route gives log-probabilities, as Python lists
                batch = given["logits_metadata"]
                metadata = batch if isinstance(batch, LogitsMetadata) else LogitsMetadata.from_forward_batch(batch)
                return processor._get_logits(selected, given["lm_head"], metadata, use_logits_buffer=False)

        compute = lora.logits_by_row(given, logits)
        if self._probe.step is not None:
            self._probe.record_logits(compute)
        elif self._sampler.active:
            self._sampler.recompute(compute)
