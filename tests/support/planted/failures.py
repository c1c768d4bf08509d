"""Patches that make an engine fail. They run in the engine's process."""

import ctypes
import os
import resource
import signal
import subprocess
import sys
import time
from pathlib import Path

import torch


def _before_mlp(model, act, *, decode):
    """Run `act(hidden)` before layer 1's MLP, in decode or in prefill. A decode step has at most two rows."""

    def hook(module, args):
        return act(args[0]) if (len(args[0]) <= 2) == decode else None

    model.model.layers[1].mlp.register_forward_pre_hook(hook)


def _detach_a_process():
    """Start a daemon-like process: it is in a new Unix session, and its parent has exited."""
    subprocess.run(["sh", "-c", 'sleep 600 & echo "detached process $!"'], start_new_session=True, check=True)


def raise_in_prefill(model):
    def look_up(hidden):
        try:
            return {}["planted key"]
        except KeyError:
            raise RuntimeError("planted wrapper")  # noqa: B904

    _detach_a_process()
    _before_mlp(model, look_up, decode=False)


def upset_torch_in_decode(model):
    _before_mlp(model, lambda hidden: hidden[:, :-1], decode=True)


def sigkill_in_decode(model):
    _detach_a_process()
    _before_mlp(model, lambda hidden: os.kill(os.getpid(), signal.SIGKILL), decode=True)


def segfault_in_prefill(model):
    def read_null(hidden):
        ctypes.string_at(0)

    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    _before_mlp(model, read_null, decode=False)


def hang_in_python(model):
    def stall(hidden):
        print("planted hang", flush=True)
        time.sleep(600)

    _detach_a_process()
    _before_mlp(model, stall, decode=True)


def hang_in_a_kernel(model):
    def stall(hidden):
        libc, mutex = ctypes.PyDLL(None), ctypes.create_string_buffer(64)
        libc.pthread_mutex_lock(mutex)
        libc.pthread_mutex_lock(mutex)  # no signal interrupts this wait, so Python handlers never run

    _detach_a_process()
    _before_mlp(model, stall, decode=True)


def mishandle_requests(model):
    """Change an id of the longest request, and end the shortest early. In vLLM, also drop the third."""

    def spoil(ids):
        if len(ids) == 70:
            ids[5] += 1
        return len(ids) == 12

    if "sglang" in type(model).__module__:
        owner, name = sys.modules["sglang.srt.managers.scheduler"].Scheduler, "_add_request_to_queue"

        def add(scheduler, request, *args, **kwargs):
            if spoil(request.origin_input_ids):
                request.sampling_params.max_new_tokens = 2
            return original(scheduler, request, *args, **kwargs)
    else:
        owner, name = sys.modules["vllm.v1.engine.llm_engine"].LLMEngine, "add_request"

        def add(engine, request, prompt, sampling, **more):
            if spoil(prompt["prompt_token_ids"]):
                sampling.max_tokens, sampling.trace_decode_token_ids = 2, sampling.trace_decode_token_ids[:2]
            return len(prompt["prompt_token_ids"]) == 20 or original(engine, request, prompt, sampling, **more)

    original = getattr(owner, name)
    setattr(owner, name, add)


def never_schedule_again(model):
    """Make vLLM's scheduler forget every request after the first, while its front end still waits for them."""
    scheduler = sys.modules["vllm.v1.core.sched.scheduler"].Scheduler
    add = scheduler.add_request
    scheduler.add_request = lambda self, request: add(self, request) if request.num_prompt_tokens == 70 else None


def refuse_difftests_arguments(model):
    """Make vLLM reject, once the model is built, a batch size that only difftest asks for."""
    core = sys.modules["vllm.v1.engine.core"].EngineCore
    allocate = core._initialize_kv_caches

    def check(self, config):
        if config.scheduler_config.max_num_seqs < 100:
            raise ValueError("planted limit")
        return allocate(self, config)

    core._initialize_kv_caches = check


def nan_then_sampler(model):
    def refusing_nan(sample):
        def checked(sampler, logits, *args, **kwargs):
            torch.multinomial(getattr(logits, "next_token_logits", logits).softmax(-1), 1)
            return sample(sampler, logits, *args, **kwargs)

        return checked

    if "sglang" in sys.modules:
        owner, name = sys.modules["sglang.srt.model_executor.model_runner"].ModelRunner, "sample"
    else:
        owner, name = sys.modules["vllm.v1.worker.gpu.sample.sampler"].Sampler, "__call__"
    setattr(owner, name, refusing_nan(getattr(owner, name)))
    model.model.layers[0].mlp.register_forward_hook(lambda module, args, output: output * torch.nan)


def exhaust_memory(model):
    torch.empty(1 << 60, dtype=torch.uint8)


def need_a_gpu(model):
    _before_mlp(model, lambda hidden: torch.ops._C.planted_kernel(hidden), decode=False)


def break_the_observer(model):
    sys.modules["difftest.observe.calls"].snapshot = torch.stack


def take_weights_for_matrices(model):
    """Make the repacking that follows loading assume 2-D weights, so that it fails on a convolution."""

    def repack_linear(layer):
        rows, columns = layer.weight.size()
        return rows, columns

    if "sglang" in type(model).__module__:  # SGLang stores the convolution as a bare matrix, vLLM as a linear layer
        for module in [*model.modules()]:
            if hasattr(module, "conv_weight"):
                module.weight = torch.nn.Parameter(module.conv_weight[:, None])
                module.quant_method = module.in_proj.quant_method
    method = next(module.quant_method for name, module in model.named_modules() if name.endswith("in_proj"))
    type(method).process_weights_after_loading = staticmethod(repack_linear)


def fill_the_disk(model):
    """Make the trace's writes fail as on a full disk, from the first decode step on."""

    def write_to_full_device(*arguments, **options):
        Path("/dev/full").write_bytes(b"trace")

    steps = sys.modules["difftest.observe.steps"]
    _before_mlp(model, lambda hidden: setattr(steps, "save_file", write_to_full_device), decode=True)


def say_hello_and_hang(model):
    """Print the process id and hang before the first step. This works for any engine."""
    _detach_a_process()
    print(f"planted hang in {os.getpid()}", flush=True)
    time.sleep(600)
