"""Check that the quantisation config matches the layout of the tensors."""

from __future__ import annotations

from collections import defaultdict
from typing import Any

import torch

from difftest.checkpoint.check import wording
from difftest.checkpoint.check.context import Context
from difftest.checkpoint.check.layout import Problem, layout_problem
from difftest.checkpoint.check.result import CheckResult
from difftest.checkpoint.folder import CONFIG
from difftest.checkpoint.layers import text_layers
from difftest.checkpoint.patterns import in_order, pattern
from difftest.checkpoint.schemes import (
    ESTABLISHED,
    MODELLED,
    UnknownLayout,
    is_exempt,
    is_quantised,
    method_of,
    quantization_config,
    scheme_for,
)
from difftest.findings import Code

_QUANT_CONFIG_FILES = ("hf_quant_config.json", "quantize_config.json", "quant_config.json")


def check_quantisation(context: Context, result: CheckResult) -> None:
    coded = {name for name in context.weights if _is_coded(context, name)}
    described = quantization_config(context.contents.config)
    if described is None:
        _undescribed(context, coded, result)
        return
    key, settings = described
    method, place = method_of(settings), {"file": CONFIG, "key": f"{key}.quant_method"}
    result.checked += 1
    if method is None:
        result.error(Code.INVALID_QUANTISATION, f"`{key}` has no `quant_method`, so no loader can use it.", **place)
    elif method not in (*MODELLED, *ESTABLISHED):
        floats = context.weights and not coded and not any(stored.unrecognised for stored in context.weights.values())
        result.not_installed(
            Code.UNKNOWN_QUANT_METHOD,
            f'`quant_method` is "{method}", which is not an established method.',
            "transformers ignores an unknown method, and an engine refuses it unless a plugin adds it.",
            f"Every stored weight is a float. If that is intended, remove `{key}`." if floats else "",
            **place,
        )
    elif method in ESTABLISHED:
        result.gap(f"The layout of {method} weights was not compared with `{key}`.")
    elif context.contents.tensors:
        try:
            _layouts(context, key, settings, coded, result)
        except UnknownLayout as layout:
            result.gap(f"The layout of {layout} weights was not compared with `{key}`.")


def _is_coded(context: Context, name: str) -> bool:
    stored, place = context.weights[name], context.placed.get(name)
    if context.meta and (place is None or not context.meta.state[place.parameter].is_floating_point()):
        return False
    return not stored.unrecognised and any(map(is_quantised, stored.parts.values()))


def _undescribed(context: Context, coded: set[str], result: CheckResult) -> None:
    if not coded or not context.contents.config:
        return
    if files := [file for file in _QUANT_CONFIG_FILES if file in context.contents.files]:
        result.gap(f"The quantisation is described in {files[0]}, which was not compared with the tensors.")
        return
    (result.error if context.meta else result.warning)(
        Code.QUANTISATION_MISMATCH,
        f"{CONFIG} has no `quantization_config`, but the files hold {wording.count(len(coded), 'quantised weight')}: "
        f"{wording.tensors(coded)}.",
        "They would be skipped, or read as floats without their scales. Fix: restore `quantization_config`.",
        file=CONFIG,
        key="quantization_config",
        location=_parameter(context, in_order(coded)[0]),
    )


def _layouts(context: Context, key: str, settings: dict[str, Any], coded: set[str], result: CheckResult) -> None:
    if not coded and scheme_for(settings, ()) is not None:
        recognised = all(stored.parts and not stored.unrecognised for stored in context.weights.values())
        # The tensor check has already reported any quantised tensor that has no parameter.
        if recognised and not any(map(is_quantised, context.contents.tensors.values())):
            message = f'`{key}` says "{method_of(settings)}", but every stored weight is a plain float.'
            result.error(Code.QUANTISATION_MISMATCH, message, f"Fix: remove `{key}`.", file=CONFIG, key=key)
        return
    if context.meta is None:
        result.gap("Quantised weights were not checked, since the architecture could not be built.")
        return
    problems: dict[Problem, list[str]] = defaultdict(list)
    coded_patterns = {pattern(name) for name in coded}
    for name, place in context.placed.items():
        if name.endswith(".weight") and place.shape and len(place.shape) == 2 and context.weights[name].parts:
            judge = _coded_problem if name in coded else _float_problem
            if problem := judge(context, settings, name, coded_patterns):
                problems[problem].append(name)
    layers = text_layers(context.weights)
    for problem, names in list(problems.items())[:8]:
        first, dotted = in_order(names)[0], f"{key}.{problem.key}"
        result.error(
            Code.QUANTISATION_MISMATCH,
            f"The weights of {wording.count(len(names), 'module')} {problem.what}: "
            f"{wording.tensors(name.removesuffix('.weight') for name in names)}.",
            "" if problem.implied is None else f"Fix: {wording.edit(dotted, problem.implied, True)} in {CONFIG}.",
            file=CONFIG,
            key=dotted,
            location=_parameter(context, first),
            layer=layers.get(first),
        )


def _coded_problem(context: Context, settings: dict[str, Any], name: str, _: set[str]) -> Problem | None:
    spellings = _spellings(context, name)
    if is_exempt(settings, spellings):
        return Problem("are quantised, although the config exempts them", _exemption_key(settings))
    scheme = scheme_for(settings, spellings)
    if scheme is None:
        return Problem("are quantised, although no config group targets them", "config_groups")
    roles = context.weights[name].roles(name)
    if method_of(settings) == "fp8" and context.weights[name].shape is None and "weight" in roles:
        return None  # some releases mix 4-bit experts in
    rows, columns = context.placed[name].shape or ()
    return layout_problem(scheme, roles, rows, columns)


def _float_problem(context: Context, settings: dict[str, Any], name: str, coded_patterns: set[str]) -> Problem | None:
    spellings = _spellings(context, name)
    if context.weights[name].unrecognised or is_exempt(settings, spellings) or scheme_for(settings, spellings) is None:
        return None
    # The other methods leave it to each model to say which of its linear modules they cover.
    explicit = method_of(settings) == "compressed-tensors" and _is_inner_linear(context, name)
    if explicit or (method_of(settings) == "fp8" and pattern(name) in coded_patterns):
        key = _exemption_key(settings)
        return Problem(f"are plain floats, but the config quantises them and does not list them under `{key}`", key)
    return None


def _is_inner_linear(context: Context, name: str) -> bool:
    """Return whether a "Linear" target covers the module. The engines use other classes for the head and routers."""
    assert context.meta is not None
    model, path = context.meta.model, _parameter(context, name).rpartition(".")[0]
    module = model.get_submodule(path)
    routes = path.endswith((".gate", "router", "_gate"))
    return isinstance(module, torch.nn.Linear) and module is not model.get_output_embeddings() and not routes


def _exemption_key(settings: dict[str, Any]) -> str:
    if method_of(settings) == "compressed-tensors":
        return "ignore"
    return "ignored_layers" if "ignored_layers" in settings else "modules_to_not_convert"


def _spellings(context: Context, name: str) -> list[str]:
    return [name.removesuffix(".weight"), _parameter(context, name).removesuffix(".weight")]


def _parameter(context: Context, name: str) -> str:
    return context.placed[name].parameter if name in context.placed else name
