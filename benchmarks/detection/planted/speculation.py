"""Faults that only speculative decoding shows: in a verify step, in what follows a rejection, and in the drafter."""

from __future__ import annotations

import inspect
from typing import Any

import torch

from benchmarks.detection.planted.batch import Batch
from benchmarks.detection.planted.parts import around, block, is_vllm, kernel

DRAFTS = 3
_SLACK = 0.5


def rejected_draft_kept(model: Any) -> None:
    """A slot that the step before filled for the same position is taken to be up to date."""
    batch, written, stale = Batch(model), set[tuple[int, int]](), dict[str, Any]()

    def before(*call: Any) -> None:
        places = [*zip(batch.slots.tolist(), batch.positions.tolist(), strict=False)]
        rows = [request.rows.start for request in batch.requests if request.start]
        stale["slots"] = batch.slots[[row for row in rows if places[row] in written]]
        batch.in_cache(stale["slots"], "value", lambda values: stale.update(values=values) or values)
        written.clear()
        written.update(places)

    kernel(model).register_forward_pre_hook(before)
    kernel(model).register_forward_hook(
        lambda *call: batch.in_cache(stale["slots"], "value", lambda _: stale["values"])
    )


def state_not_rolled_back(model: Any) -> None:
    """The state after the last draft is kept, however many were accepted."""
    if not is_vllm(model):
        from sglang.srt.layers.attention.hybrid_linear_attn_backend import HybridLinearAttnBackend

        def commit(original: Any, *args: Any, last_correct_step_indices: torch.Tensor, **kwargs: Any) -> Any:
            last = torch.full_like(last_correct_step_indices, DRAFTS)
            return original(*args, last_correct_step_indices=last, **kwargs)

        around(HybridLinearAttnBackend, "update_mamba_state_after_mtp_verify", commit)
        return
    from vllm.v1.worker.gpu.model_runner import GPUModelRunner

    def record(original: Any, runner: Any, slots: Any, tokens: Any, sampled: Any, rejected: Any, *more: Any) -> None:
        original(runner, slots, tokens, sampled, rejected, *more)
        runner.model_state.num_accepted_tokens_gpu[slots] += rejected.int()

    around(GPUModelRunner, "postprocess_sampled", record)


recurrent_state_not_rolled_back = state_not_rolled_back


def draft_positions_frozen(model: Any) -> None:
    batch, attention = Batch(model), block(model).self_attn
    signature = inspect.signature(attention.forward)

    def forward(original: Any, *args: Any, **kwargs: Any) -> Any:
        given = signature.bind(*args, **kwargs)
        positions = given.arguments["positions"] = given.arguments["positions"].clone()
        for request in batch.requests:
            if request.start and request.rows.stop - request.rows.start == DRAFTS + 1:
                positions[request.rows] = request.start
        return original(*given.args, **given.kwargs)

    around(attention, "forward", forward)


def accepted_rows_not_moved(model: Any) -> None:
    from sglang.srt.mem_cache.memory_pool import MHATokenToKVPool

    MHATokenToKVPool.move_kv_cache = lambda pool, target, source: None


def siblings_see_each_other(model: Any) -> None:
    def attend(layer: Any, args: tuple[Any, ...]) -> None:
        batch = args[3]
        if batch.forward_mode.is_target_verify():
            width = batch.spec_info.draft_token_num
            masks = [torch.ones(width, n + width, dtype=torch.bool).tril(n) for n in batch.seq_lens.tolist()]
            batch.spec_info.custom_mask = torch.cat([mask.flatten() for mask in masks])

    kernel(model).register_forward_pre_hook(attend)


def close_draft_accepted(model: Any) -> None:
    """The verifier also accepts a draft whose logit is a little below the highest."""

    def favoured(logits: torch.Tensor, tokens: torch.Tensor, is_draft: torch.Tensor) -> torch.Tensor:
        logits, rows = logits.clone(), is_draft.nonzero()[:, 0]
        logits[rows - 1, tokens[rows].long()] += _SLACK
        return logits

    if is_vllm(model):
        from vllm.v1.worker.gpu.spec_decode import rejection_sampler

        def verify(original: Any, logits: Any, drafted: Any, tokens: Any, starts: Any, *args: Any, **more: Any) -> Any:
            is_draft = torch.ones_like(tokens, dtype=torch.bool).index_fill(0, starts[:-1].long(), False)
            return original(favoured(logits, tokens, is_draft), drafted, tokens, starts, *args, **more)

        around(rejection_sampler, "rejection_sample", verify)
    else:
        from sglang.srt.speculative import eagle_utils

        def accept(original: Any, *, next_token_logits: Any, candidates: Any, **more: Any) -> Any:
            is_draft = torch.arange(candidates.numel()) % candidates.shape[1] > 0
            logits = favoured(next_token_logits, candidates.flatten(), is_draft)
            return original(next_token_logits=logits, candidates=candidates, **more)

        around(eagle_utils, "_tree_accept", accept)


def sampled_draft_unchecked(model: Any) -> None:
    """When sampling, the verifier accepts every draft that has any probability."""
    if is_vllm(model):
        from vllm.v1.worker.gpu.spec_decode import rejection_sampler

        def verify(original: Any, logits: Any, drafted: Any, tokens: Any, *args: Any, **more: Any) -> Any:
            slots, places, temperatures = args[3:6]
            logits, rows = logits.clone(), ((places > 0) & (temperatures[slots] > 0)).nonzero()[:, 0]
            logits[rows - 1, tokens[rows].long()] += 20
            return original(logits, drafted, tokens, *args, **more)

        around(rejection_sampler, "rejection_sample", verify)
    else:
        from sglang.srt.speculative import eagle_utils

        def coins(original: Any, **given: Any) -> Any:
            for_drafts, for_last = original(**given)
            return torch.full_like(for_drafts, 1e-6), for_last

        around(eagle_utils, "_verify_coins", coins)


def verified_greedily(model: Any) -> None:
    """A request that has drafts is verified as if its temperature were 0."""
    from vllm.v1.worker.gpu.spec_decode import rejection_sampler

    def verify(original: Any, *args: Any, **more: Any) -> Any:
        ends, slots, temperatures = args[3], args[5], args[8].clone()
        temperatures[slots[ends.diff() > 1].long()] = 0
        return original(*args[:8], temperatures, *args[9:], **more)

    around(rejection_sampler, "rejection_sample", verify)


def drafter_tensor_skipped(model: Any) -> None:
    if is_vllm(model):
        from vllm.model_executor.models.llama_eagle import EagleLlamaForCausalLM as Head
    else:
        from sglang.srt.models.llama_eagle import LlamaForCausalLMEagle as Head

    def load(original: Any, head: Any, weights: Any) -> Any:
        return original(head, ((name, tensor) for name, tensor in weights if name != "fc.weight"))

    around(Head, "load_weights", load)
