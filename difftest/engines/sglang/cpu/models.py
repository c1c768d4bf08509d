"""Places where SGLang treats a model otherwise than on CUDA, because of the device or of the backend's name."""

from typing import Any
from unittest.mock import patch

from sglang.srt.arg_groups import model_hook
from sglang.srt.arg_groups.resolution_hooks import register_resolution_hook
from sglang.srt.layers.layernorm import Gemma4RMSNorm
from sglang.srt.model_executor import model_runner
from sglang.srt.models.gemma4_mm import Gemma4ForConditionalGeneration
from sglang.srt.runtime_context import attention_backends

from difftest.cpu.triton_interpreter.gaps import Overlay
from difftest.errors import CouldNotTest


def install() -> None:
    register_resolution_hook("handle_model_specific_adjustments")(_pass_as_flash_attention)
    _refuse_causal_images()
    # On the CPU device SGLang pads heads and widths to fit the ranks, and trips over models without attention.
    model_runner.adjust_config_with_unaligned_cpu_tp = lambda model_config, *args, **kwargs: model_config
    Gemma4RMSNorm.forward_native = _always_weighted_norm


def _always_weighted_norm(self: Any, x: Any) -> Any:
    """The fallback skips the weight of an unscaled norm. The kernel does not, and the router keeps its scale there."""
    shift = self.scale_shift if self.with_scale else 0.0
    return (self._norm(x.float()) * (self.weight.float() + shift)).type_as(x)


def _pass_as_flash_attention(server_args: Any, adjust: Any) -> None:
    """Families with sinks or windows list the backends that have them. Ours does, unlike the one it is named for."""
    resolve = model_hook.resolved_view

    def view(arguments: Any) -> Any:
        resolved = resolve(arguments)
        return Overlay(resolved, attention_backend="fa3") if resolved.attention_backend == "torch_native" else resolved

    with patch.object(model_hook, "resolved_view", view):
        adjust(server_args)


def _refuse_causal_images() -> None:
    """On a GPU this model defaults to the one backend that takes its image masks. Under any other it drops them."""
    prepare = Gemma4ForConditionalGeneration.prepare_attn_masks

    def prepare_or_refuse(*args: Any, **kwargs: Any) -> Any:
        if attention_backends()[0] == "torch_native":
            raise CouldNotTest(
                "This model's images need SGLang's Triton backend: set args: {attention_backend: triton}."
            )
        return prepare(*args, **kwargs)

    Gemma4ForConditionalGeneration.prepare_attn_masks = prepare_or_refuse
