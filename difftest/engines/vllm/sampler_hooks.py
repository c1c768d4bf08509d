"""Report the steps of the output stage to a `SamplerTap`. vLLM's public logits processors run after some of its own."""

from __future__ import annotations

import sys
from contextlib import ExitStack
from functools import partial
from typing import Any

from difftest.engines.vllm import lora
from difftest.engines.vllm.speculation import ScriptedDrafts, tree_of
from difftest.observe.probe import Probe
from difftest.observe.sampler import SamplerTap, is_output_request, sampled_rows
from difftest.observe.wrapping import private_api, wrap, wrapped

_SAMPLER = "vllm.v1.worker.gpu.sample.sampler"
_VERIFIER = "vllm.v1.worker.gpu.spec_decode.rejection_sampler"


class SamplerHooks:
    def __init__(self, probe: Probe, runner: Any) -> None:
        sizes = probe.launch.parallel
        self._tap, self._model = SamplerTap(probe.root, probe.rank, sizes.sampling_rank), probe.model
        self._no_rows: Any = None
        """An empty tensor like the model's hidden states, once the model has run."""
        self._skips_model = False
        self._logits_of = partial(lora.logits_of, runner, probe.model)
        wrap(runner, "sample", self._sample)
        if getattr(runner, "speculator", None) is not None:
            ScriptedDrafts(probe, runner, self._tap)
        if getattr(runner, "use_aux_hidden_state_outputs", False):
            return  # the drafter reads the model's inner layers, so they cannot be skipped
        # Replicas that share experts wait for each other in every layer, so none may skip the model.
        if runner.device.type == "cpu" and not (sizes.data > 1 and probe.routers):
            wrap(runner, "prepare_attn", self._prepare_attn)
            wrap(self._model, "forward", self._forward)

    def _prepare_attn(self, original: Any, batch: Any) -> Any:
        self._skips_model = self._no_rows is not None and not self._tap.needs_model(batch.req_ids)
        return original(batch)

    def _forward(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        if self._skips_model and "positions" in kwargs:
            return self._no_rows.new_zeros(kwargs["positions"].shape[-1], *self._no_rows.shape[1:])
        return original(*args, **kwargs)

    def _sample(self, original: Any, hidden: Any, batch: Any, *args: Any, **kwargs: Any) -> Any:
        tap, model, self._no_rows = self._tap, self._model, hidden[:0].clone()
        if not any(map(is_output_request, batch.req_ids)):
            return original(hidden, batch, *args, **kwargs)
        with private_api("a step's rows", "vllm"):
            bounds, ids, ends = batch.query_start_loc_np, batch.input_ids.tolist(), batch.seq_lens.tolist()
            fed = [ids[bounds[index] : bounds[index + 1]] for index in range(len(batch.req_ids))]
            # vLLM appends a random suffix to a request's id.
            rows = [
                row
                for index, request in enumerate(batch.req_ids)
                for row in sampled_rows(request.partition("-")[0], ends[index], fed[index], tree_of(batch, index))
            ]

        def compute_logits(original: Any, *args: Any, **kwargs: Any) -> Any:
            logits = original(*args, **kwargs)
            tap.logits(logits)
            return logits

        def draw(original: Any, logits: Any, *args: Any, **kwargs: Any) -> Any:
            if kwargs.get("apply_temperature") is False:
                tap.drawn_from(logits)
            return original(logits, *args, **kwargs)

        def verify(original: Any, logits: Any, *args: Any, **kwargs: Any) -> Any:
            if len(logits) == len(rows):  # a very wide batch is verified in parts
                tap.drawn_from(logits)
            return original(logits, *args, **kwargs)

        with tap.step(rows), ExitStack() as stack:
            tap.recompute(partial(self._logits_of, hidden))
            stack.enter_context(wrapped(model, "compute_logits", compute_logits))
            if hasattr(sampler := sys.modules.get(_SAMPLER), "gumbel_sample"):
                stack.enter_context(wrapped(sampler, "gumbel_sample", draw))
            if hasattr(verifier := sys.modules.get(_VERIFIER), "rejection_sample"):
                stack.enter_context(wrapped(verifier, "rejection_sample", verify))
            return original(hidden, batch, *args, **kwargs)
