"""Patches that make an engine behave on a CPU as it does on a GPU. They run in the engine's process."""

import copy
import inspect
import os
import sys

import torch
from torch.nn.functional import pad

PADDING = 3
FAULT = 1.001


def _around(owner, name, around):
    original = getattr(owner, name)
    setattr(owner, name, lambda *args, **kwargs: around(original, *args, **kwargs))


def _caller(name):
    """Return the engine's instance of the class `name` from the call stack that is loading the model."""
    held = (entry.frame.f_locals.get("self") for entry in inspect.stack(0))
    return next(value for value in held if name in [kind.__name__ for kind in type(value).__mro__])


def _in_decode(args, kwargs):
    return len(kwargs["hidden_states"] if "hidden_states" in kwargs else args[0]) <= 2


def _overwrite_arguments(layer):
    def add_norm(original, hidden, residual=None, *args, **kwargs):
        if residual is None:
            return original(hidden, residual, *args, **kwargs)
        normed, added = original(hidden.clone(), residual.clone(), *args, **kwargs)
        return hidden.copy_(normed), residual.copy_(added)

    def mlp(original, hidden, *args, **kwargs):
        output = original(hidden, *args, **kwargs)
        hidden.fill_(7)
        return output

    _around(layer.input_layernorm, "forward", add_norm)
    _around(layer.post_attention_layernorm, "forward", add_norm)
    _around(layer.mlp, "forward", mlp)


def _share_an_output_buffer(modules):
    buffer = torch.empty(1 << 20)

    def into_buffer(original, *args, **kwargs):
        output = original(*args, **kwargs)
        return buffer[: output.numel()].view(output.shape).copy_(output)

    for module in modules:
        _around(module, "forward", into_buffer)


def _pad_rows(model):
    """Run every layer on extra padding rows, which attention fills with NaN."""
    real = []

    def padded(original, input_ids, positions, *args, **kwargs):
        real[:] = [len(input_ids)]
        return original(pad(input_ids, (0, PADDING)), pad(positions, (0, PADDING)), *args, **kwargs)[: real[0]]

    def attention(original, q, k, v, *args, **kwargs):
        assert len(q) == real[0] + PADDING
        output = original(q[: real[0]], k[: real[0]], v[: real[0]], *args, **kwargs)
        return pad(output, (0, 0, 0, PADDING), value=torch.nan)

    _around(model.model, "forward", padded)
    for layer in model.model.layers:
        _around(layer.self_attn.attn, "forward", attention)


def _warm_up_vllm():
    from vllm.v1.worker.gpu.warmup import warmup_kernels

    worker = _caller("Worker")

    def before_requests(original):
        warmup_kernels(worker.model_runner, worker.execute_model, worker.sample_tokens)
        (group,) = worker.model_runner.attn_groups[0]
        print(f"planted: warmed up, blocks of {group.kernel_block_size} in {group.kv_cache_spec.block_size}")
        return original()

    def between_steps(original, scheduled):
        if scheduled.scheduled_new_reqs and scheduled.scheduled_new_reqs[0].req_id.startswith("difftest"):
            worker.model_runner._dummy_run(16)
            print("planted: ran a dummy batch")
        return original(scheduled)

    _around(worker, "compile_or_warm_up_model", before_requests)
    _around(worker, "execute_model", between_steps)


def _warm_up_sglang():
    """Run dummy tokens through each step's slots first, under other request ids, and call an MLP outside any step."""
    worker, runner = _caller("TpModelWorker"), _caller("ModelRunner")

    def with_dummy_batch(original, batch, *args, **kwargs):
        dummy = copy.copy(batch)
        dummy.rids, dummy.input_ids = ["warm-up"] * len(batch.rids), torch.ones_like(batch.input_ids)
        original(dummy, *args, **kwargs)
        print(f"planted: ran a dummy batch, pages of {runner.page_size}")
        result = original(batch, *args, **kwargs)
        runner.model.model.layers[0].mlp(torch.ones(256, runner.model_config.hidden_size))
        return result

    def once_started(original, *args, **kwargs):
        del worker.forward_batch_generation
        _around(runner, "forward", with_dummy_batch)  # outside difftest's wrapper, which is added after the patch
        return original(*args, **kwargs)

    _around(worker, "forward_batch_generation", once_started)


def reuse_memory(model):
    """Add overwritten arguments, a shared output buffer, padded rows, warm-up passes and small kernel blocks."""
    print(f"planted: process {os.getpid()} was spawned: {'--multiprocessing-fork' in sys.orig_argv}")
    for layer in model.model.layers:
        _overwrite_arguments(layer)
    _share_an_output_buffer([part for layer in model.model.layers for part in (layer.self_attn, layer.mlp)])
    _pad_rows(model)
    if "sglang" in type(model).__module__:
        _warm_up_sglang()
    else:
        from difftest.engines.vllm.cpu.attention import PagedBackend

        PagedBackend.get_supported_kernel_block_sizes = staticmethod(lambda *spec, **named: [16])
        _warm_up_vllm()


def reuse_memory_with_a_fault(model):
    _around(model.model.layers[1].mlp, "forward", lambda original, *args, **kwargs: original(*args, **kwargs) * FAULT)
    reuse_memory(model)


def _fuse_away(layer, name, when, factor):
    """Make the block do the module's work without triggering the module's hooks."""
    module = getattr(layer, name)

    class Fused(type(module)):
        def __call__(self, *args, **kwargs):
            if when(args, kwargs):
                return super().forward(*args, **kwargs) * factor
            return super().__call__(*args, **kwargs)

    module.__class__ = Fused


def _pass_quantised(norm, consumer, factor):
    """Pass the norm's output as (bytes, scale, dtype). Nothing is rounded, so the usual bound holds."""

    def pack(hidden):
        return (hidden / 2).view(torch.float8_e4m3fn), torch.full((len(hidden), 1), 2.0), hidden.dtype

    def unpack(value):
        return value[0].view(value[2]) * value[1] if isinstance(value, tuple) else value

    def produce(original, *args, **kwargs):
        output = original(*args, **kwargs)
        return (pack(output[0]), output[1]) if isinstance(output, tuple) else pack(output)

    def consume(original, *args, **kwargs):
        return original(*map(unpack, args), **{name: unpack(value) for name, value in kwargs.items()}) * factor

    _around(norm, "forward", produce)
    _around(consumer, "forward", consume)


def fuse(model, factor=1.0):
    first, second, third = model.model.layers
    _pass_quantised(first.input_layernorm, first.self_attn, 1.0)
    _fuse_away(first, "mlp", lambda args, kwargs: True, factor)
    _fuse_away(second, "self_attn", _in_decode, factor)
    _pass_quantised(third.post_attention_layernorm, third.mlp, factor)


def fuse_with_faults(model):
    fuse(model, 1.01)
