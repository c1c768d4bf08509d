"""Faults in sampling, stopping and text. Each function is a case's `patch`."""

from difftest.observe.wrapping import wrap


def vllm_worst_token(model):
    from vllm.v1.worker.gpu.sample.sampler import Sampler

    def sample(original, *args, **kwargs):
        _, logits = original(*args, **kwargs)
        return logits.argmin(-1), logits

    wrap(Sampler, "sample", sample)


def vllm_several(model):
    """Drop the repetition penalty, halve log-probabilities, lose multi-byte text, and go on past the end token."""
    from vllm import SamplingParams
    from vllm.v1.engine.detokenizer import FastIncrementalDetokenizer
    from vllm.v1.worker.gpu.sample import logprob
    from vllm.v1.worker.gpu.sample.penalties import PenaltiesState

    def add_request(original, state, index, parameters):
        result = original(state, index, parameters)
        state.repetition_penalty.np[index] = 1
        return result

    wrap(PenaltiesState, "add_request", add_request)
    wrap(logprob, "compute_token_logprobs", lambda original, *args: original(*args) / 2)
    wrap(FastIncrementalDetokenizer, "decode_next", lambda f, *args: f(*args).encode("ascii", "ignore").decode())
    SamplingParams.eos_token_id = None


def vllm_never_stops(model):
    from vllm.v1.core.sched import scheduler

    def check_stop(original, request, length):
        return bool(request.sampling_params.trace_decode_token_ids) and original(request, length)

    wrap(scheduler, "check_stop", check_stop)


def vllm_loses_a_reply(model):
    from vllm.v1.engine.output_processor import RequestState

    def make(original, state, *args, **kwargs):
        return None if state.parent_req else original(state, *args, **kwargs)

    wrap(RequestState, "make_request_output", make)


def sglang_several(model):
    """Drop the repetition penalty, halve log-probabilities, keep one token too few, and miss stop strings."""
    from sglang.srt.layers import sampler
    from sglang.srt.layers.logprob_processor import OutputLogprobProcessor
    from sglang.srt.managers.req import Req
    from sglang.srt.sampling import penalties

    def fewer(original, probs, top_ks, *args):
        return original(probs, (top_ks - 1).clamp(min=1), *args)

    penalties.apply_scaling_penalties = lambda logits, scales: None
    wrap(OutputLogprobProcessor, "compute_logprobs", lambda f, self, logprobs, *args: f(self, logprobs / 2, *args))
    wrap(sampler, "top_k_top_p_min_p_filter_sorted_probs_torch", fewer)
    Req._stop_match_tail_len = lambda self, accepted: 1


def sglang_other_row(model):
    """In a batch with prompt log-probabilities, sample every request from the last one's logits."""
    from sglang.srt.layers.logits_processor import LogitsProcessor

    def forward(original, *args, **kwargs):
        output = original(*args, **kwargs)
        if output.input_token_logprobs is not None:
            output.next_token_logits[:] = output.next_token_logits[-1].clone()
        return output

    wrap(LogitsProcessor, "forward", forward)


def sglang_never_stops(model):
    from sglang.srt.managers.req import Req

    def update(original, request, *args):
        return original(request, *args) if request.sampling_params.custom_params else None

    wrap(Req, "update_finish_state", update)


def sglang_raises(model):
    from sglang.srt.sampling import penalties

    penalties.apply_scaling_penalties = lambda logits, scales: logits[10**6]
