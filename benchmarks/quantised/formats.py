"""Write a float checkpoint in each quantised format, with the tensor names and config of the tool that makes it."""

from __future__ import annotations

import json
import re
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file

Tensors = dict[str, torch.Tensor]

_PROJECTION = re.compile(r"\.layers\.\d+\..*(_proj\w*|\.w[123])\.weight$")
_STACKED = re.compile(r"\.experts\.(gate_up|down)_proj$")
_TOWER = re.compile(r"vision|visual")
_FP8, _FP8_MAX = torch.float8_e4m3fn, 448.0
_FP4 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
_INPUT_RANGE = 8.0
"""The range that static scales allow an activation. A tiny model's are mostly well inside it."""
_GROUP = 32


@dataclass(frozen=True)
class Format:
    encode: Callable[[torch.Tensor], Tensors]
    """A function from a float32 weight, [out, in], to its tensors by their suffixes."""
    config: dict[str, Any]
    cache_scales: bool = False
    stacked: bool = False
    """Whether only stacked experts are quantised, as in gpt-oss."""


def write(form: Format | None, source: Path, out: Path, dtype: str | None = None) -> Path:
    """Write `source` in a format, or leave it unquantised. Its other tensors are cast to `dtype`, if one is given."""
    shutil.copytree(source, out, dirs_exist_ok=True, ignore=shutil.ignore_patterns("*.safetensors*"))
    tensors, exempt = {}, ["lm_head"]
    for name, tensor in (item for file in sorted(source.glob("*.safetensors")) for item in load_file(file).items()):
        module = name.removesuffix(".weight")
        if form and form.stacked and _STACKED.search(name):
            tensors |= {f"{name}_{role}": part for role, part in form.encode(tensor.float().mT).items()}
        elif form and not form.stacked and tensor.ndim == 2 and _PROJECTION.search(name) and not _TOWER.search(name):
            tensors |= {f"{module}.{role}": part for role, part in form.encode(tensor.float()).items()}
        else:
            tensors[name] = tensor.to(getattr(torch, dtype)) if dtype and tensor.is_floating_point() else tensor
            if tensor.ndim == 2 and module not in (name, "lm_head") and "embed" not in name:
                exempt.append(module)
        if form and form.cache_scales and name.endswith(".k_proj.weight"):
            scale, attention = float(tensor.abs().max()) / 8, name.removesuffix(".k_proj.weight")
            tensors |= {f"{attention}.k_scale": torch.tensor(scale), f"{attention}.v_scale": torch.tensor(scale / 2)}
    save_file({name: t.contiguous() for name, t in tensors.items()}, out / "model.safetensors", {"format": "pt"})
    config = json.loads((out / "config.json").read_text(encoding="utf-8")) | ({"dtype": dtype} if dtype else {})
    if form:
        key = (
            "ignore" if form.config["quant_method"] in ("compressed-tensors", "modelopt") else "modules_to_not_convert"
        )
        config["quantization_config"] = {key: exempt, **form.config}
    (out / "config.json").write_text(json.dumps(config, indent=2), encoding="utf-8")
    return out


def pack(codes: torch.Tensor, bits: int = 4) -> torch.Tensor:
    """Pack unsigned [rows, values] into int32 [rows, words], the first value in the lowest bits."""
    words = (codes.long().unflatten(1, (-1, 32 // bits)) << torch.arange(0, 32, bits)).sum(-1)
    return torch.where(words >= 2**31, words - 2**32, words).int()


def _compressed(form: str, weights: dict[str, Any], inputs: dict[str, Any] | None = None) -> dict[str, Any]:
    weights = {"symmetric": True, "dynamic": False, **weights}
    group = {"targets": ["Linear"], "weights": weights, "input_activations": inputs and weights | inputs}
    status = {"quantization_status": "compressed", "config_groups": {"group_0": group}}
    return {"quant_method": "compressed-tensors", "format": form, **status}


def _fp8_by_row(weight: torch.Tensor) -> Tensors:
    scale = (weight.abs().amax(1, keepdim=True) / _FP8_MAX).clamp(min=1e-6).bfloat16()
    return {"weight": (weight / scale).clamp(-_FP8_MAX, _FP8_MAX).to(_FP8), "weight_scale": scale}


def _fp8_static(weight: torch.Tensor) -> Tensors:
    scale, inputs = weight.abs().max() / _FP8_MAX, torch.tensor(_INPUT_RANGE / _FP8_MAX)
    return {"weight": (weight / scale).to(_FP8), "weight_scale": scale, "input_scale": inputs}


def _fp8_by_block(weight: torch.Tensor) -> Tensors:
    blocks = weight.unflatten(1, (-1, 128)).unflatten(0, (-1, 128))
    scale = blocks.abs().amax((1, 3), keepdim=True) / _FP8_MAX
    return {"weight": (blocks / scale).view_as(weight).to(_FP8), "weight_scale_inv": scale[:, 0, :, 0]}


def _int8_by_row(weight: torch.Tensor) -> Tensors:
    scale = (weight.abs().amax(1, keepdim=True) / 127).bfloat16()
    return {"weight": (weight / scale).round().clamp(-127, 127).to(torch.int8), "weight_scale": scale}


def _int8_static(weight: torch.Tensor) -> Tensors:
    return _int8_by_row(weight) | {"input_scale": torch.tensor([_INPUT_RANGE / 127])}


def _int4(weight: torch.Tensor, symmetric: bool) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Return unsigned codes [out, in], and scales and zero points [out, groups]."""
    groups = weight.unflatten(1, (-1, _GROUP))
    low, high = (-groups.abs().amax(2), groups.abs().amax(2)) if symmetric else groups.aminmax(dim=2)
    scale = ((high - low) / 15).clamp(min=1e-4).bfloat16()
    zero = torch.full_like(low, 8) if symmetric else (-low / scale).round().clamp(0, 15)
    return ((groups / scale[..., None]).round() + zero[..., None]).clamp(0, 15).flatten(1), scale, zero


def _packed(weight: torch.Tensor) -> Tensors:
    codes, scale, _ = _int4(weight, True)
    return {"weight_packed": pack(codes), "weight_scale": scale, "weight_shape": torch.tensor(weight.shape)}


def _gptq(weight: torch.Tensor) -> Tensors:
    codes, scale, zero = _int4(weight, True)
    groups = torch.arange(weight.shape[1], dtype=torch.int32) // _GROUP
    return {"qweight": pack(codes).T, "scales": scale.T.half(), "qzeros": pack(zero.T - 1), "g_idx": groups}


def _awq(weight: torch.Tensor) -> Tensors:
    codes, scale, zero = _int4(weight, False)
    words, zeros = (
        pack(part.T.unflatten(1, (-1, 8))[..., [0, 2, 4, 6, 1, 3, 5, 7]].flatten(1)) for part in (codes, zero)
    )
    return {"qweight": words, "scales": scale.T.half(), "qzeros": zeros}


def _fp4_bytes(values: torch.Tensor) -> torch.Tensor:
    codes = torch.bucketize(values.abs().contiguous(), (_FP4[1:] + _FP4[:-1]) / 2) + 8 * (values < 0)
    return (codes[..., 0::2] + 16 * codes[..., 1::2]).to(torch.uint8)


def _mxfp4(weight: torch.Tensor) -> Tensors:
    groups = weight.unflatten(-1, (-1, 32))
    exponent = (groups.abs().amax(-1) / 6).log2().ceil()
    return {"blocks": _fp4_bytes(groups / exponent.exp2()[..., None]), "scales": (exponent + 127).to(torch.uint8)}


def _mxfp4_packed(weight: torch.Tensor) -> Tensors:
    parts = _mxfp4(weight)
    return {"weight_packed": parts["blocks"].flatten(1), "weight_scale": parts["scales"]}


def _nvfp4(weight: torch.Tensor) -> Tensors:
    """Every weight gets the same global scale, since the parts of a fused layer must share theirs."""
    groups, factor = weight.unflatten(1, (-1, 16)), torch.tensor([_FP8_MAX * 6 / 0.75])
    scale = (groups.abs().amax(2) / 6 * factor).clamp(max=_FP8_MAX).to(_FP8)
    packed = _fp4_bytes(groups * factor / scale.float()[..., None]).flatten(1)
    inputs = torch.tensor([_FP8_MAX * 6 / _INPUT_RANGE])
    return {"weight_packed": packed, "weight_scale": scale, "weight_global_scale": factor, "input_global_scale": inputs}


def _modelopt_nvfp4(weight: torch.Tensor) -> Tensors:
    parts = _nvfp4(weight)
    inverses = {
        "weight_scale_2": 1 / parts["weight_global_scale"][0],
        "input_scale": 1 / parts["input_global_scale"][0],
    }
    return {"weight": parts["weight_packed"], "weight_scale": parts["weight_scale"], **inverses}


_FP8_ROWS = {"num_bits": 8, "type": "float", "strategy": "channel"}
_INT8_ROWS = _FP8_ROWS | {"type": "int"}
_BY_TOKEN = {"strategy": "token", "dynamic": True}
_INT4 = {"num_bits": 4, "type": "int", "strategy": "group", "group_size": _GROUP}
_NVFP4 = {"num_bits": 4, "type": "float", "strategy": "tensor_group", "group_size": 16}
_CACHE = {"num_bits": 8, "type": "float", "strategy": "tensor", "symmetric": True, "dynamic": False}

FP8_WEIGHTS = Format(_fp8_by_row, _compressed("float-quantized", _FP8_ROWS))
FP8_DYNAMIC = Format(_fp8_by_row, _compressed("float-quantized", _FP8_ROWS, _BY_TOKEN))
FP8_WITH_CACHE = Format(_fp8_by_row, FP8_DYNAMIC.config | {"kv_cache_scheme": _CACHE}, cache_scales=True)
FP8_STATIC = Format(_fp8_static, {"quant_method": "fp8", "activation_scheme": "static"})
FP8_BLOCK = Format(
    _fp8_by_block, {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
)
INT8_DYNAMIC = Format(_int8_by_row, _compressed("int-quantized", _INT8_ROWS, _BY_TOKEN))
INT8_STATIC = Format(_int8_static, _compressed("int-quantized", _INT8_ROWS, {"strategy": "tensor"}))
W4A16 = Format(_packed, _compressed("pack-quantized", _INT4))
GPTQ = Format(_gptq, {"quant_method": "gptq", "bits": 4, "group_size": _GROUP, "sym": True, "desc_act": False})
AWQ = Format(_awq, {"quant_method": "awq", "bits": 4, "group_size": _GROUP, "zero_point": True, "version": "gemm"})
MXFP4_EXPERTS = Format(_mxfp4, {"quant_method": "mxfp4"}, stacked=True)
MXFP4 = Format(
    _mxfp4_packed, _compressed("mxfp4-pack-quantized", _INT4 | {"type": "float", "scale_dtype": "torch.uint8"})
)
NVFP4 = Format(_nvfp4, _compressed("nvfp4-pack-quantized", _NVFP4, {"dynamic": "local"}))
MODELOPT_NVFP4 = Format(_modelopt_nvfp4, {"quant_method": "modelopt", "quant_algo": "NVFP4", "group_size": 16})
