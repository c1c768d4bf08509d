"""Patches that make an engine take, on a CPU, the paths that it takes only on a GPU."""

import torch

from difftest.errors import RefusedDtype

FAULT = 1.001


def call_other_forwards(model):
    """Call the modules as vLLM's CUDA file for Qwen3.5 does, past `forward`. The last MLP is faulty."""

    def fused(norm, hidden, residual):
        normed = type(norm).forward(norm, hidden, residual)
        return (None, normed, hidden) if residual is None else (None, *normed)

    def forward(layer, positions, hidden_states, residual, **more):
        _, hidden, residual = layer.input_layernorm.forward_fused(hidden_states, residual)
        hidden = layer.self_attn(positions=positions, hidden_states=hidden)
        _, hidden, residual = layer.post_attention_layernorm.forward_fused(hidden, residual)
        return layer.mlp.forward_cuda(hidden), residual

    def forward_cuda(mlp, hidden):
        return type(mlp).forward(mlp, hidden) * (FAULT if mlp is model.model.layers[-1].mlp else 1)

    for layer in model.model.layers:
        layer.forward, layer.mlp.forward_cuda = forward.__get__(layer), forward_cuda.__get__(layer.mlp)
        for norm in (layer.input_layernorm, layer.post_attention_layernorm):
            norm.forward_fused = fused.__get__(norm)


def refuse_float32(model):
    raise RefusedDtype.by_backend("vllm", "FLASHMLA")


def resize_in_float(model, change=lambda image: image, modes=None):
    """Take torchvision's own path for a GPU."""
    from torchvision.transforms.v2.functional import _geometry

    def interpolate(image, mode, **options):
        return change(torch.nn.functional.interpolate(image, mode=(modes or {}).get(mode, mode), **options))

    _geometry._do_native_uint8_resize_on_cpu, _geometry.interpolate = lambda mode: False, interpolate


def resize_in_float_too_bright(model):
    resize_in_float(model, change=lambda image: image + 1)


def resize_with_bicubic(model):
    resize_in_float(model, modes={"lanczos": "bicubic"})


def hide_pixel_values(model):
    """Hand the pixel values over as a proxy, as SGLang's CUDA IPC transport does."""
    from difftest.worker import jobs

    keep = jobs._keep_media
    jobs._keep_media = lambda path, clips, items: keep(
        path, clips, [{**item, "pixel_values": object()} for item in items]
    )
