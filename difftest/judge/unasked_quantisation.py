"""Report quantisation that neither the checkpoint nor the setup asks for.

The rounding baseline widens to whatever formats the engine uses, so no value would show it.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any

from difftest.findings import Code, Finding, Stage
from difftest.judge.evidence import Evidence, Outcome
from difftest.trace.rounding import Kernel

_FOR_LAYERS = re.compile(r"quant|fp[48]|int8|a8|torchao|marlin_input", re.IGNORECASE)
_FOR_THE_CACHE = re.compile(r"kv_cache_dtype|kv_?quant", re.IGNORECASE)


def judge(evidence: Evidence) -> Outcome:
    if evidence.options is None or evidence.plan.other_weights:
        return Outcome()
    text = evidence.config.get("text_config") or {}
    config = text | evidence.config
    scheme = config.get("quantization_config") or text.get("quantization_config") or {}
    findings = []
    if not any(map(_FOR_LAYERS.search, evidence.options)):
        findings += [*_in_layers(evidence, scheme)][:1]
    caches = [cache for aligned in evidence.aligned for cache in aligned.quantised_caches]
    # The kernels of sparse attention choose their own format, and ModelOpt names the cache's in a file of its own.
    implied = "index_topk" in config or "modelopt" in str(scheme.get("quant_method"))
    in_scheme = any(value for key, value in scheme.items() if key.startswith("kv_"))
    if caches and not (implied or in_scheme or any(map(_FOR_THE_CACHE.search, evidence.options))):
        findings.append(_finding("kv_cache_dtype", f"the K/V cache to {caches[0].rounding}"))
    return Outcome(findings=findings)


def _in_layers(evidence: Evidence, scheme: dict[str, Any]) -> Iterator[Finding]:
    kernels: Iterator[Kernel] = (kernel for aligned in evidence.aligned for kernel in aligned.kernels)
    for kernel in kernels:
        name = next(iter(kernel.parameters), "a layer")
        if kernel.weights and not scheme:
            yield _finding("quantization", f"{name} to {kernel.weights}")
        elif kernel.activations and (not scheme or _is_weight_only(scheme)):
            yield _finding("quantization", f"the input of {name.removesuffix('.weight')} to {kernel.activations}")


def _is_weight_only(scheme: dict[str, Any]) -> bool:
    """Return whether the checkpoint is meant to run on unquantised activations. For FP4, that depends on the GPU."""

    def weight_only(group: dict[str, Any]) -> bool:
        weights = group.get("weights") or {}
        return not group.get("input_activations") and (weights.get("type"), weights.get("num_bits")) != ("float", 4)

    if scheme.get("quant_method") != "compressed-tensors":
        return scheme.get("quant_method") in ("gptq", "awq")
    return all(isinstance(group, dict) and weight_only(group) for group in (scheme.get("config_groups") or {}).values())


def _finding(key: str, what: str) -> Finding:
    message = (
        f"The engine quantises {what}, and neither the checkpoint nor the setup asks for that.\n"
        f'If it is meant to, set "{key}" in the setup\'s args.'
    )
    return Finding(code=Code.UNASKED_QUANTISATION, at_fault="engine", stage=Stage.SETTINGS, key=key, message=message)
