"""Write valid compressed-tensors checkpoints from a float one, with plain torch."""

import json
import re
import shutil
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

_PROJECTION = re.compile(r"\.layers\.\d+\..*(_proj\w*|\.w[123])\.weight$")
_TOWER = re.compile(r"vision|visual")
_FP8_MAX = torch.finfo(torch.float8_e4m3fn).max


def w4a16(src: Path, out: Path, group: int = 32) -> Path:
    """Quantise to symmetric 4-bit weights in groups, packed eight per int32."""

    def encode(weight):
        rows, columns = weight.shape
        groups = weight.float().view(rows, columns // group, group)
        scale = (groups.abs().amax(-1) / 7.5).clamp(min=1e-4).to(weight.dtype)
        codes = (groups / scale.float()[..., None]).round().clamp(-8, 7).view(rows, columns)
        return {"weight_packed": pack(codes + 8), "weight_scale": scale, "weight_shape": torch.tensor([rows, columns])}

    weights = {"num_bits": 4, "type": "int", "symmetric": True, "strategy": "group", "group_size": group}
    return _quantise(src, out, encode, "pack-quantized", weights)


def fp8(src: Path, out: Path, *, activations: bool = False) -> Path:
    """Quantise to FP8 weights with per-row scales. With ``activations``, the engine also quantises inputs per token."""

    def encode(weight):
        scale = (weight.float().abs().amax(1, keepdim=True) / _FP8_MAX).clamp(min=1e-4).to(weight.dtype)
        codes = (weight.float() / scale.float()).clamp(-_FP8_MAX, _FP8_MAX).to(torch.float8_e4m3fn)
        return {"weight": codes, "weight_scale": scale}

    weights = {"num_bits": 8, "type": "float", "symmetric": True, "strategy": "channel"}
    inputs = {**weights, "strategy": "token", "dynamic": True} if activations else None
    return _quantise(src, out, encode, "float-quantized", weights, inputs)


def pack(codes: torch.Tensor, bits: int = 4) -> torch.Tensor:
    """Pack unsigned [rows, values] into int32 [rows, words], the first value in the lowest bits."""
    words = (codes.long().unflatten(1, (-1, 32 // bits)) << torch.arange(0, 32, bits)).sum(-1)
    return torch.where(words >= 2**31, words - 2**32, words).int()


def _quantise(src, out, encode, form, weights, inputs=None):
    shutil.copytree(src, out, dirs_exist_ok=True, ignore=shutil.ignore_patterns("*.safetensors*"))
    tensors, ignore = {}, ["lm_head"]
    for file in sorted(src.glob("*.safetensors")):
        for name, tensor in load_file(file).items():
            module = name.removesuffix(".weight")
            if tensor.ndim == 2 and _PROJECTION.search(name) and not _TOWER.search(name):
                tensors |= {f"{module}.{role}": part for role, part in encode(tensor).items()}
                continue
            tensors[name] = tensor
            if tensor.ndim == 2 and module != name and "embed" not in name and module != "lm_head":
                ignore.append(module)
    save_file(tensors, out / "model.safetensors", metadata={"format": "pt"})
    group = {"targets": ["Linear"], "weights": {**weights, "dynamic": False}, "input_activations": inputs}
    config = json.loads((out / "config.json").read_text())
    config["quantization_config"] = {
        "quant_method": "compressed-tensors",
        "format": form,
        "quantization_status": "compressed",
        "config_groups": {"group_0": group},
        "ignore": ignore,
    }
    (out / "config.json").write_text(json.dumps(config, indent=2))
    return out
