"""Report a vLLM worker's work to the probe. vLLM has no public hook for loading, a step's rows or its caches."""

from __future__ import annotations

from contextlib import ExitStack
from functools import partial
from typing import Any

from difftest.engines.base import cpu_substitutes
from difftest.engines.vllm import lora, parallel, pressure, quantised, reload, settings
from difftest.engines.vllm.cache import Caches
from difftest.engines.vllm.forwards import OTHER_FORWARDS
from difftest.engines.vllm.sampler_hooks import SamplerHooks
from difftest.engines.vllm.speculation import tree_of
from difftest.engines.vllm.workarounds import recognise_refused_float32
from difftest.errors import CouldNotTest
from difftest.observe import crash
from difftest.observe.drafter import DrafterTrace
from difftest.observe.probe import Probe, Router, Scheduled
from difftest.observe.wrapping import private_api, wrap, wrapped

_REPORTED = (
    "load_model",
    "add_lora",
    "determine_available_memory",
    "initialize_from_config",
    "compile_or_warm_up_model",
    "execute_model",
    "sample_tokens",
)


def install() -> None:
    with private_api("the worker", "vllm"):
        from vllm.v1.engine.core import EngineCore
        from vllm.v1.worker.worker_base import WorkerWrapperBase

        wrap(EngineCore, "__init__", crash.reporting)
        wrap(WorkerWrapperBase, "init_device", _init_device)
    pressure.install()
    recognise_refused_float32()


def _init_device(original: Any, wrapper: Any) -> Any:
    """Hook the worker. `init_device` is the first call that a worker of any class gets."""
    worker = wrapper.worker
    wrap(worker, "load_model", partial(_load_model, worker))
    for name in _REPORTED:
        if hasattr(worker, name):
            wrap(worker, name, crash.reporting)
    return crash.reporting(original, wrapper)


def _load_model(worker: Any, original: Any, *args: Any, **kwargs: Any) -> Any:
    from vllm.model_executor.model_loader.base_loader import BaseModelLoader

    probe = Probe(parallel.rank_of(worker), settings.read)
    probe.other_forwards = OTHER_FORWARDS

    drafter = DrafterTrace(probe)

    def load_weights(original: Any, loader: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
        if probe.model is not None:  # a loader's parent class, or a draft model
            with drafter.loading(model):
                return original(loader, model, *args, **kwargs)
        with probe.loading(model, _implementation(model)):
            return original(loader, model, *args, **kwargs)

    with ExitStack() as stack:
        for loader in _subclasses(BaseModelLoader):
            if "load_weights" in vars(loader):
                stack.enter_context(wrapped(loader, "load_weights", load_weights))
        result = original(*args, **kwargs)
        drafter.write()
        if probe.model is None:
            raise CouldNotTest("difftest cannot observe this load_format of vllm.")
        if not probe.launch.served:
            with private_api("the model runner", "vllm"):
                _Steps(probe, worker)
                if probe.launch.pooling is None:
                    SamplerHooks(probe, worker.model_runner)
                lora.install(probe, worker.model_runner)
            reload.install(probe, worker)
        return result


def _subclasses(parent: Any) -> set[type]:
    return {kind for child in parent.__subclasses__() for kind in (child, *_subclasses(child))}


def _implementation(model: Any) -> str:
    backend = "vllm.model_executor.models.transformers"
    return (
        "transformers" if any(type(m).__module__.startswith(backend) for m in (model, *model.children())) else "native"
    )


class _Steps:
    """The hooks on the model runner that report each step to the probe."""

    def __init__(self, probe: Probe, worker: Any) -> None:
        self._probe, self._runner = probe, worker.model_runner
        probe.activations = quantised.activations
        self._caches: Caches | None = None
        self._tables: Any = None
        wrap(self._runner, "initialize_kv_cache", self._initialize_kv_cache)
        wrap(self._runner, "prepare_attn", self._prepare_attn)
        wrap(self._runner, "execute_model", self._execute_model)
        wrap(self._runner, "sample", self._sample)
        if "video" in probe.launch.media:
            wrap(probe.model, "forward", self._forward)
        if probe.launch.pooling is not None:
            wrap(self._runner, "pool", self._pool)
        if getattr(self._runner, "speculative_config", None) is not None:
            wrap(self._runner.model_state, "preprocess_state", self._preprocess_state)
        for name, module in probe.model.named_modules():
            if hasattr(router := getattr(module, "router", None), "select_experts"):
                probe.routers.append(Router(name, router, "select_experts", partial(parallel.own_choices, module)))
                probe.experts[name] = partial(parallel.expert_slots, module)

    def _initialize_kv_cache(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        substitutes = cpu_substitutes(__package__, self._probe.model)
        self._caches = self._probe.ready(self._runner.device.type, substitutes, lambda: Caches(self._runner))
        return result

    def _prepare_attn(self, original: Any, batch: Any) -> Any:
        self._tables, mappings = original(batch)
        with private_api("a step's rows", "vllm"):
            slots = batch.idx_mapping_np
            bounds, ids, ends = batch.query_start_loc_np, batch.input_ids.tolist(), batch.seq_lens.tolist()
            # vLLM appends a random suffix to a request's id.
            scheduled = [
                Scheduled(
                    request.partition("-")[0],
                    ends[index],
                    ids[bounds[index] : bounds[index + 1]],
                    int(slots[index]),
                    tree_of(batch, index),
                )
                for index, request in enumerate(batch.req_ids)
            ]
        self._probe.begin(scheduled)
        return self._tables, mappings

    def _preprocess_state(self, original: Any, batch: Any, *args: Any, **kwargs: Any) -> Any:
        """Read the states once vLLM has moved them to the blocks that this step uses."""
        result, probe = original(batch, *args, **kwargs), self._probe
        if (step := probe.step) is not None and (caches := self._caches) is not None:
            slots = batch.idx_mapping_np
            probe.record_committed_states(lambda n: caches.committed(self._tables, n, step.spans[n], int(slots[n])))
        return result

    def _execute_model(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        self._probe.end()
        with self._probe.flushing():
            result = original(*args, **kwargs)
            if (step := self._probe.step) is not None and (caches := self._caches) is not None:
                wanted = self._probe.wants_layer
                self._probe.record_caches(lambda index: caches.read(self._tables, index, step.spans[index], wanted))
            return result

    def _forward(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        self._probe.record_positions(kwargs.get("positions"))
        return original(*args, **kwargs)

    def _pool(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            return original(*args, **kwargs)
        finally:
            self._probe.end()

    def _sample(self, original: Any, hidden: Any, *args: Any, **kwargs: Any) -> Any:
        probe = self._probe
        if probe.step is None:
            return original(hidden, *args, **kwargs)

        def compute_logits(original: Any, *args: Any, **kwargs: Any) -> Any:
            logits = original(*args, **kwargs)
            probe.record_sampled(logits)
            return logits

        try:
            probe.record_logits(partial(lora.logits_of, self._runner, probe.model, hidden))
            with wrapped(probe.model, "compute_logits", compute_logits):
                return original(hidden, *args, **kwargs)
        finally:
            probe.end()
