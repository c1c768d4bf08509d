"""The faults that the cases beside this file plant. The captures hold line numbers of this file."""

import os
import signal


def _mlp(model):
    return model.model.layers[-1].mlp


def _scale(module, factor):
    module.register_forward_hook(lambda module, args, output: output * factor)


def scale_the_mlp(model):
    _scale(_mlp(model), 1.5)


def nudge_the_mlp(model):
    _scale(_mlp(model), 1.01)


def scale_only_as_served(model):
    if os.environ["DIFFTEST_TRACE"].endswith("served"):
        _scale(_mlp(model), 1.1)


def scale_the_keys(model):
    model.model.layers[0].self_attn.qkv_proj.weight[256:384] *= 1.25


def roll_the_router(model):
    layer = model.model.layers[-1]
    gate = (getattr(layer, "mlp", None) or layer.block_sparse_moe).gate
    gate.register_forward_hook(lambda module, args, output: (output[0].roll(1, -1), *output[1:]))


def roll_the_logits(model):
    def roll(module, args, output):
        output.next_token_logits = output.next_token_logits.roll(7, -1)

    model.logits_processor.register_forward_hook(roll)


def drop_a_column_in_decode(model):
    _mlp(model).register_forward_pre_hook(lambda module, args: args[0][:, :-1] if len(args[0]) == 1 else None)


def kill_in_decode(model):
    def kill(module, args):
        if len(args[0]) == 1:
            os.kill(os.getpid(), signal.SIGKILL)

    _mlp(model).register_forward_pre_hook(kill)


def raise_in_prefill(model):
    def look_up(module, args):
        try:
            return {}["planted key"]
        except KeyError as error:
            raise RuntimeError("planted wrapper") from error

    _mlp(model).register_forward_pre_hook(look_up)


def narrow_the_experts(model):
    experts = next(module for module in model.modules() if hasattr(module, "w2_weight"))

    def narrow(module, args):
        experts.w2_weight.data = experts.w2_weight.data[..., :-1]

    model.model.layers[0].register_forward_pre_hook(narrow)


def need_the_default_loader(model):
    from vllm.config import get_current_vllm_config

    if get_current_vllm_config().load_config.load_format == "auto":
        _mlp(model).kernel_choice = "plain"
    _mlp(model).register_forward_pre_hook(lambda module, args: module.kernel_choice and None)
