"""Do the quantisation config and the tensors' layout agree?"""

from __future__ import annotations

from collections import defaultdict
from typing import Any

import torch

from difftest.checkpoint.check import wording
from difftest.checkpoint.check.layout import Problem, layout_problem
from difftest.checkpoint.check.result import CheckResult
from difftest.checkpoint.check.subject import Subject
from difftest.checkpoint.folder import CONFIG
from difftest.checkpoint.layers import text_layers
from difftest.checkpoint.patterns import in_order, pattern
from difftest.checkpoint.schemes import (
    ESTABLISHED,
    MODELLED,
    UnknownLayout,
    holds_codes,
    is_exempt,
    method_of,
    quantization_config,
    scheme_for,
)
from difftest.findings import Code

_OWN_FILES = ("hf_quant_config.json", "quantize_config.json", "quant_config.json")


def check_quantisation(subject: Subject, result: CheckResult) -> None:
    coded = {name for name in subject.weights if _is_coded(subject, name)}
    described = quantization_config(subject.contents.config)
    if described is None:
        _undescribed(subject, coded, result)
        return
    key, settings = described
    method, place = method_of(settings), {"file": CONFIG, "key": f"{key}.quant_method"}
    result.checked += 1
    if method is None:
        result.error(Code.INVALID_QUANTISATION, f"`{key}` has no `quant_method`, so no loader can use it.", **place)
    elif method not in (*MODELLED, *ESTABLISHED):
        floats = subject.weights and not coded and not any(stored.foreign for stored in subject.weights.values())
        result.not_installed(
            Code.UNKNOWN_QUANT_METHOD,
            f'`quant_method` is "{method}", which is not an established method.',
            "transformers passes over an unknown method, and an engine refuses it unless a plugin adds it.",
            f"Every stored weight is a float. If that is meant, remove `{key}`." if floats else "",
            **place,
        )
    elif method in ESTABLISHED:
        result.gap(f"The layout of {method} weights was not held against `{key}`.")
    elif subject.contents.tensors:
        try:
            _layouts(subject, key, settings, coded, result)
        except UnknownLayout as layout:
            result.gap(f"The layout of {layout} weights was not held against `{key}`.")


def _is_coded(subject: Subject, name: str) -> bool:
    stored, place = subject.weights[name], subject.placed.get(name)
    if subject.blueprint and (place is None or not subject.blueprint.state[place.parameter].is_floating_point()):
        return False
    return not stored.foreign and any(map(holds_codes, stored.parts.values()))


def _undescribed(subject: Subject, coded: set[str], result: CheckResult) -> None:
    if not coded or not subject.contents.config:
        return
    if own := [file for file in _OWN_FILES if file in subject.contents.files]:
        result.gap(f"The quantisation is described in {own[0]}, which was not held against the tensors.")
        return
    (result.error if subject.blueprint else result.warning)(
        Code.QUANTISATION_MISMATCH,
        f"{CONFIG} has no `quantization_config`, but the files hold {wording.count(len(coded), 'quantised weight')}: "
        f"{wording.tensors(coded)}.",
        "They would be skipped, or read as floats without their scales. Fix: restore `quantization_config`.",
        file=CONFIG,
        key="quantization_config",
        location=_parameter(subject, in_order(coded)[0]),
    )


def _layouts(subject: Subject, key: str, settings: dict[str, Any], coded: set[str], result: CheckResult) -> None:
    if not coded and scheme_for(settings, ()) is not None:
        if all(stored.parts and not stored.foreign for stored in subject.weights.values()) and not _strays(subject):
            message = f'`{key}` says "{method_of(settings)}", but every stored weight is a plain float.'
            result.error(Code.QUANTISATION_MISMATCH, message, f"Fix: remove `{key}`.", file=CONFIG, key=key)
        return
    if subject.blueprint is None:
        result.gap("Quantised weights were not measured, since the architecture could not be built.")
        return
    problems: dict[Problem, list[str]] = defaultdict(list)
    coded_patterns = {pattern(name) for name in coded}
    for name, place in subject.placed.items():
        if name.endswith(".weight") and place.shape and len(place.shape) == 2 and subject.weights[name].parts:
            judge = _coded_problem if name in coded else _float_problem
            if problem := judge(subject, settings, name, coded_patterns):
                problems[problem].append(name)
    layers = text_layers(subject.weights)
    for problem, names in list(problems.items())[:8]:
        first, dotted = in_order(names)[0], f"{key}.{problem.key}"
        result.error(
            Code.QUANTISATION_MISMATCH,
            f"The weights of {wording.count(len(names), 'module')} {problem.what}: "
            f"{wording.tensors(name.removesuffix('.weight') for name in names)}.",
            "" if problem.implied is None else f"Fix: {wording.edit(dotted, problem.implied, True)} in {CONFIG}.",
            file=CONFIG,
            key=dotted,
            location=_parameter(subject, first),
            layer=layers.get(first),
        )


def _strays(subject: Subject) -> bool:
    """Quantised tensors that found no parameter, which the tensor check has reported."""
    return any(map(holds_codes, subject.contents.tensors.values()))


def _coded_problem(subject: Subject, settings: dict[str, Any], name: str, _: set[str]) -> Problem | None:
    spellings = _spellings(subject, name)
    if is_exempt(settings, spellings):
        return Problem("are quantised, although the config exempts them", _exemption_key(settings))
    scheme = scheme_for(settings, spellings)
    if scheme is None:
        return Problem("are quantised, although no config group targets them", "config_groups")
    roles = subject.weights[name].roles(name)
    if method_of(settings) == "fp8" and subject.weights[name].shape is None and "weight" in roles:
        return None  # some releases mix 4-bit experts in
    rows, columns = subject.placed[name].shape or ()
    return layout_problem(scheme, roles, rows, columns)


def _float_problem(subject: Subject, settings: dict[str, Any], name: str, coded_patterns: set[str]) -> Problem | None:
    spellings = _spellings(subject, name)
    if subject.weights[name].foreign or is_exempt(settings, spellings) or scheme_for(settings, spellings) is None:
        return None
    # The other methods leave it to each model to say which of its linear modules they cover.
    explicit = method_of(settings) == "compressed-tensors" and _is_inner_linear(subject, name)
    if explicit or (method_of(settings) == "fp8" and pattern(name) in coded_patterns):
        key = _exemption_key(settings)
        return Problem(f"are plain floats, but the config quantises them and does not list them under `{key}`", key)
    return None


def _is_inner_linear(subject: Subject, name: str) -> bool:
    """The engines build the head and the routers as other classes, which a "Linear" target does not reach."""
    assert subject.blueprint is not None
    model, path = subject.blueprint.model, _parameter(subject, name).rpartition(".")[0]
    module = model.get_submodule(path)
    routes = path.endswith((".gate", "router", "_gate"))
    return isinstance(module, torch.nn.Linear) and module is not model.get_output_embeddings() and not routes


def _exemption_key(settings: dict[str, Any]) -> str:
    if method_of(settings) == "compressed-tensors":
        return "ignore"
    return "ignored_layers" if "ignored_layers" in settings else "modules_to_not_convert"


def _spellings(subject: Subject, name: str) -> list[str]:
    return [name.removesuffix(".weight"), _parameter(subject, name).removesuffix(".weight")]


def _parameter(subject: Subject, name: str) -> str:
    return subject.placed[name].parameter if name in subject.placed else name
