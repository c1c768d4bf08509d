"""Parse quantisation configs, and recognise the tensor names of quantised formats. Imports no torch."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

from difftest.checkpoint.layers import text_key, text_section
from difftest.checkpoint.safetensors_file import TensorHeader

MODELLED = ("compressed-tensors", "fp8", "gptq", "awq")
"""The methods whose layouts difftest knows."""
ESTABLISHED = (
    *("aqlm", "auto-round", "bitnet", "bitsandbytes", "bitsandbytes_4bit", "bitsandbytes_8bit", "eetq", "fbgemm_fp8"),
    *("fp_quant", "higgs", "hqq", "modelopt", "modelopt_fp4", "modelopt_fp8", "mxfp4", "mxfp8", "quanto", "quark"),
    *("spqr", "torchao", "vptq", "w4afp8", "w8a8_fp8", "w8a8_int8"),
)
"""Other methods that transformers or an engine ships with."""

_SIDE = re.compile(
    r"(?P<module>.+)\.(qweight|qzeros|scales|g_idx|SCB|(weight|input|output|activation)[._]\w[\w.]*|scale)"
)
_STACKED_SIDE = re.compile(r"(?P<parameter>.+?)_(blocks|scales|scale|scale_inv|weight_scale|input_scale)")
Layout = Literal["packed", "plain", "gptq", "awq", "fp4"]
_COMPRESSED_LAYOUTS: dict[str, Layout] = {
    "pack-quantized": "packed",
    "int-quantized": "plain",
    "float-quantized": "plain",
    "naive-quantized": "plain",
    "mxfp8-quantized": "plain",
    "nvfp4-pack-quantized": "fp4",
    "mxfp4-pack-quantized": "fp4",
}
_EXEMPTIONS = ("ignore", "ignored_layers", "modules_to_not_convert")


class UnknownLayout(Exception):
    """A quantised layout that difftest does not support. The text names the layout."""


@dataclass(frozen=True)
class Scheme:
    """The quantised storage format of one [out, in] weight."""

    layout: Layout
    bits: int
    key: str = ""
    """The dotted prefix of the scheme's settings, relative to the quantisation config."""
    floating: bool = False
    symmetric: bool = True
    block: tuple[int | None, int | None] | None = None
    """The numbers of rows and columns that share a scale, where None means all.

    If ``block`` itself is None, the scales are per tensor or per row.
    """


def quantization_config(config: dict[str, Any]) -> tuple[str, Any] | None:
    """Return the dotted key and the value of the quantisation config, or None if there is none."""
    for key in ("quantization_config", "compression_config"):
        if config.get(key) is not None:
            return key, config[key]
    nested = text_section(config).get("quantization_config")
    return None if nested is None else (text_key(config, "quantization_config"), nested)


def method_of(settings: Any) -> str | None:
    if not isinstance(settings, dict):
        return None
    if method := settings.get("quant_method"):
        return str(method).lower().replace("compressed_tensors", "compressed-tensors")
    if settings.get("load_in_4bit") or settings.get("load_in_8bit"):
        return "bitsandbytes"
    return "modelopt" if "quant_algo" in settings else None


def has_unchecked_layout(config: dict[str, Any]) -> bool:
    """Return whether the checkpoint uses an established method whose layout difftest cannot check."""
    found = quantization_config(config)
    return found is not None and method_of(found[1]) in ESTABLISHED


def weight_of(name: str) -> str | None:
    """Return the name of the float weight that a packed weight, a scale or a zero point belongs to."""
    if match := _SIDE.fullmatch(name):
        return f"{match['module']}.weight"
    if match := _STACKED_SIDE.fullmatch(name):
        return match["parameter"]
    return None


def is_cache_scale(name: str) -> bool:
    return bool(re.search(r"\.(k|v|q|kv|prob)_(scale|zero_point)$", name))


def is_quantised(header: TensorHeader) -> bool:
    """Return whether a tensor is a matrix of quantised values, which need their scales to be interpreted."""
    return len(header.shape) >= 2 and header.dtype.startswith(("I8", "U8", "I16", "I32", "U32", "F8", "F6", "F4"))


def is_exempt(settings: dict[str, Any], spellings: Sequence[str]) -> bool:
    """Return whether the config leaves a module unquantised. ``spellings`` are the module's alternative names."""
    entries = [entry for key in _EXEMPTIONS for entry in settings.get(key) or ()]
    if method_of(settings) == "compressed-tensors":
        return any(_matches(entry, spellings) for entry in entries)
    return any(f".{entry}." in f".{name}." for entry in entries for name in spellings)


def scheme_for(settings: dict[str, Any], spellings: Sequence[str]) -> Scheme | None:
    """Return a linear module's scheme, ignoring exemptions, or None if the config does not quantise the module."""
    method = method_of(settings)
    if method == "compressed-tensors":
        return _compressed(settings, spellings)
    if method == "fp8":
        block = settings.get("weight_block_size")
        return Scheme("plain", 8, floating=True, block=(block[0], block[1]) if block else None)
    if method == "mxfp4":
        return Scheme("fp4", 4, floating=True, block=(1, 32))
    if (method or "").startswith("modelopt"):
        return _modelopt(str(settings.get("quant_algo")).upper())
    variant = str(settings.get("checkpoint_format") or settings.get("version") or method).lower()
    if method not in MODELLED or variant not in ("gptq", "gptq_v2", "awq", "gemm") or settings.get("dynamic"):
        raise UnknownLayout(f"{method} ({'per-module settings' if settings.get('dynamic') else variant})")
    group = settings.get("group_size", settings.get("q_group_size", -1))
    bits = settings.get("bits", settings.get("w_bit", 4))
    return Scheme("gptq" if method == "gptq" else "awq", bits, block=(1, group if group > 0 else None))


def _modelopt(algorithm: str) -> Scheme:
    if algorithm in ("NVFP4", "W4A16_NVFP4"):
        return Scheme("fp4", 4, floating=True, block=(1, 16))
    if algorithm in ("FP8", "FP8_PER_CHANNEL_PER_TOKEN"):
        return Scheme("plain", 8, floating=True)
    raise UnknownLayout(f"modelopt ({algorithm})")


def _compressed(settings: dict[str, Any], spellings: Sequence[str]) -> Scheme | None:
    if (settings.get("sparsity_config") or {}).get("format", "dense") != "dense" or settings.get("transform_config"):
        raise UnknownLayout("compressed-tensors with sparse or rotated weights")
    groups = settings.get("config_groups") or {}
    if not all(isinstance(group, dict) for group in groups.values()):
        raise UnknownLayout("compressed-tensors with preset schemes")
    by_name = (key for key, group in groups.items() if any(_matches(t, spellings) for t in group.get("targets", ())))
    by_class = (key for key, group in groups.items() if "Linear" in group.get("targets", ()))
    key = next(by_name, None) or next(by_class, None)
    weights = groups[key].get("weights") if key else None
    form = (groups[key].get("format") if key else None) or settings.get("format")
    if not weights or form == "dense":
        return None
    if form not in _COMPRESSED_LAYOUTS:
        raise UnknownLayout(f"compressed-tensors ({form})")
    strategy = weights.get("strategy") or ("group" if (weights.get("group_size") or 0) > 0 else "channel")
    blocks = {"tensor": (None, None), "channel": (1, None), "group": (1, weights.get("group_size"))}
    blocks["tensor_group"] = blocks["group"]
    blocks["block"] = tuple(weights.get("block_structure") or ())
    if len(blocks.get(strategy, ())) != 2:
        raise UnknownLayout(f"compressed-tensors (strategy {strategy})")
    return Scheme(
        _COMPRESSED_LAYOUTS[form],
        weights.get("num_bits", 8),
        f"config_groups.{key}.weights.",
        floating=weights.get("type") == "float",
        symmetric=weights.get("symmetric", True),
        block=blocks[strategy],
    )


def _matches(entry: str, spellings: Sequence[str]) -> bool:
    if entry.startswith("re:"):
        return any(re.match(entry[3:], name) for name in spellings)
    return entry in spellings
