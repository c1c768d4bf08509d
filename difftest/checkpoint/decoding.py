"""Decode one quantised weight from the tensors that a checkpoint stores for it."""

from __future__ import annotations

from collections.abc import Mapping
from math import ceil
from typing import Any

import torch

from difftest.checkpoint.schemes import Scheme, UnknownLayout, method_of, scheme_for

Parts = dict[str, torch.Tensor]
"""One weight's tensors, by the suffix after the module's name, such as ``qweight``."""

_AWQ_ORDER = [0, 4, 1, 5, 2, 6, 3, 7]  # the nibble that holds each of a word's eight columns
_KNOWN = {"weight", "weight_packed", "weight_scale", "weight_scale_inv", "weight_zero_point", "weight_shape"}
_KNOWN |= {"weight_g_idx", "qweight", "qzeros", "scales", "scale", "g_idx"}
_KNOWN |= {"weight_blocks", "weight_scales", "weight_global_scale", "weight_scale_2"}
_SCALES = ("weight_scale_inv", "scale", "weight_scales", "weight_scale")
_FP4_VALUES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0, -0.0, -0.5, -1.0, -1.5, -2.0, -3.0, -4.0, -6.0)
_EXPONENT_BIAS = 127
_MX_GROUP = 32


def decoded(weight: str, tensors: Mapping[str, torch.Tensor], settings: Any) -> torch.Tensor:
    """Return the float32 value of `weight`, given its tensors by name and the quantisation config."""
    parts = {_role(weight, name): tensor for name, tensor in tensors.items()}
    scheme = scheme_for(settings if isinstance(settings, dict) else {}, [weight.removesuffix(".weight")])
    unknown = [role for role in parts if role not in _KNOWN and not role.startswith(("input_", "output_", "activ"))]
    if scheme is None or unknown:
        raise UnknownLayout(f"{method_of(settings)} with `.{(unknown or list(parts))[0]}` tensors")
    return _decoded(scheme, parts, settings).contiguous()


def _role(weight: str, name: str) -> str:
    if weight.endswith(".weight"):
        return name.removeprefix(weight.removesuffix("weight"))
    # Stacked experts are parameters, not modules: gate_up_proj, gate_up_proj_scale_inv.
    return "weight" + name.removeprefix(weight).removeprefix("_weight")


def _decoded(scheme: Scheme, parts: Parts, settings: dict[str, Any]) -> torch.Tensor:
    """Return the float32 weight, [out, in]."""
    if scheme.layout == "gptq":
        codes, zeros = _unpacked(parts["qweight"].T, scheme.bits), _unpacked(parts["qzeros"], scheme.bits).T
        if settings.get("checkpoint_format", "gptq") == "gptq":  # this format stores each zero point minus one
            zeros = (zeros + 1) % (1 << scheme.bits)
        return _scaled(scheme, codes, parts["scales"].T, zeros, parts.get("g_idx"))
    if scheme.layout == "awq":
        if scheme.bits != 4:
            raise UnknownLayout(f"awq with {scheme.bits} bits")
        codes, zeros = (_unpacked(parts[role], 4).unflatten(1, (-1, 8)) for role in ("qweight", "qzeros"))
        return _scaled(
            scheme, codes[..., _AWQ_ORDER].flatten(1).T, parts["scales"].T, zeros[..., _AWQ_ORDER].flatten(1).T
        )
    scales = parts[next((role for role in _SCALES if role in parts), "weight_scale")]
    if scales.dtype == torch.uint8:  # the microscaling formats store only an exponent
        scales = (scales.float() - _EXPONENT_BIAS).exp2()
    if scheme.layout == "fp4":
        return _fp4(scheme, parts, scales)
    if method_of(settings) == "fp8" and parts["weight"].dtype in (torch.int8, torch.uint8):  # MXFP4 experts mixed in
        return _fp4(Scheme("fp4", 4, floating=True, block=(1, _MX_GROUP)), parts, scales)
    zero_points = None if scheme.symmetric else parts["weight_zero_point"]
    if scheme.layout == "plain":
        if parts["weight"].is_floating_point() != scheme.floating:
            raise UnknownLayout(f"{method_of(settings)} with {parts['weight'].dtype} weights")
        return _scaled(scheme, parts["weight"], scales, zero_points, parts.get("weight_g_idx"))
    middle = 1 << (scheme.bits - 1)
    codes = _unpacked(parts["weight_packed"], scheme.bits) - middle
    if "weight_shape" in parts:
        rows, columns = parts["weight_shape"].tolist()
        if ceil(columns * scheme.bits / 32) != parts["weight_packed"].shape[1] or rows != len(codes):
            raise ValueError("weight_shape")
        codes = codes[:, :columns]
    if zero_points is not None and zero_points.dtype == torch.int32:  # packed along the output axis
        zero_points = _unpacked(zero_points.T, scheme.bits).T[: len(codes)] - middle
    return _scaled(scheme, codes, scales, zero_points, parts.get("weight_g_idx"))


def _fp4(scheme: Scheme, parts: Parts, scales: torch.Tensor) -> torch.Tensor:
    """Decode two values from each byte, low nibble first. NVFP4 has a second scale, for the whole weight."""
    if (
        stacked := "weight_blocks" in parts
    ):  # gpt-oss: [experts, out, groups, bytes], for a weight of [experts, in, out]
        packed = parts["weight_blocks"].flatten(-2)
    else:
        packed = parts["weight_packed" if "weight_packed" in parts else "weight"].view(torch.uint8)
    table = torch.tensor(_FP4_VALUES, device=packed.device)
    weight = _scaled(scheme, table[torch.stack([packed & 15, packed >> 4], -1).flatten(-2).int()], scales)
    if "weight_global_scale" in parts:
        weight /= parts["weight_global_scale"].float().reshape(*weight.shape[:-2], 1, 1)
    if "weight_scale_2" in parts:
        weight *= parts["weight_scale_2"].float().reshape(*weight.shape[:-2], 1, 1)
    return weight.mT if stacked else weight


def _unpacked(words: torch.Tensor, bits: int) -> torch.Tensor:
    """Unpack int32 [rows, words] into unsigned [rows, values], lowest bits first."""
    if 32 % bits or words.dtype != torch.int32:
        raise UnknownLayout(f"{bits}-bit values packed in {words.dtype}")
    shifts = torch.arange(0, 32, bits, dtype=torch.int32, device=words.device)
    return ((words.unsqueeze(-1) >> shifts) & ((1 << bits) - 1)).flatten(-2)


def _scaled(
    scheme: Scheme,
    codes: torch.Tensor,
    scales: torch.Tensor,
    zeros: torch.Tensor | None = None,
    groups: torch.Tensor | None = None,
) -> torch.Tensor:
    """Return ``(codes - zeros) * scales`` as float32 [..., out, in].

    ``codes`` is [..., out, in]. ``scales`` and ``zeros`` have one value per quantisation block. ``groups`` is [in], and
    gives each column's block.
    """
    *stacked, rows, columns = codes.shape
    high, wide = scheme.block or (1 if scales.shape[len(stacked) :][:1] == (rows,) else None, None)
    grid = (*stacked, ceil(rows / (high or rows)), ceil(columns / (wide or columns)))
    if groups is None or bool((groups < 0).any()):
        groups = torch.arange(columns, device=codes.device) // (wide or columns)

    def spread(values: torch.Tensor) -> torch.Tensor:
        if values.ndim == len(grid) and values.shape != grid:
            raise ValueError("scales")
        blocks = torch.arange(rows, device=codes.device) // (high or rows)
        return values.float().reshape(grid)[..., blocks, :][..., groups.long()]

    return (codes.float() if zeros is None else codes.float() - spread(zeros)) * spread(scales)
