"""Check that an adapter's files agree with each other and with its base model. Reads only the tensors' headers."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import torch

from difftest.checkpoint.architecture import first_line
from difftest.checkpoint.check import wording
from difftest.checkpoint.check.result import CheckResult
from difftest.checkpoint.contents import Contents
from difftest.checkpoint.folder import CONFIG, LfsPointer
from difftest.checkpoint.lora import files, injected
from difftest.checkpoint.lora.injected import Injected, Placed, UnsupportedAdapter, shown
from difftest.errors import stop_if_exhausted
from difftest.findings import Code
from difftest.folder_kinds import ADAPTER_CONFIG, ADAPTER_WEIGHTS

_REQUIRED = ("peft_type", "r", "lora_alpha", "target_modules")
"""The keys that the engines read without a default."""
_OWN_TOKENIZER = ("tokenizer.json", "tokenizer_config.json", "chat_template.jinja")


def check_adapter(contents: Contents, base: Path, trust_remote_code: bool = False) -> CheckResult:
    """Check an adapter against the checkpoint whose config is in `base`.

    If the adapter is of a kind that difftest cannot judge, nothing counts as checked, and the last gap says why.
    """
    result = CheckResult()
    if problem := contents.json_problem(ADAPTER_CONFIG):
        code = Code.LFS_POINTER if isinstance(problem, LfsPointer) else Code.INVALID_JSON
        result.error(code, f"{ADAPTER_CONFIG} {problem}.", file=ADAPTER_CONFIG)
    elif reason := files.unsupported(contents.json(ADAPTER_CONFIG)):
        result.gap(reason)
        return result
    elif _config_is_usable(contents.json(ADAPTER_CONFIG), result) and (tensors := _tensors(contents, result)):
        result.checked += len(tensors) + 1
        try:
            _against_base(contents, tensors, base, trust_remote_code, result)
        except UnsupportedAdapter as refusal:
            result = CheckResult()
            result.gap(str(refusal))
            return result
    result.checked += 1
    if any(name in contents.files for name in _OWN_TOKENIZER):
        result.gap("The tokenizer files beside the adapter are not used. The engines take the base model's.")
    result.findings.sort(key=lambda finding: finding.severity != "error")
    return result


def _config_is_usable(config: dict[str, Any], result: CheckResult) -> bool:
    def error(key: str, problem: str) -> None:
        result.error(Code.INVALID_ADAPTER, f'"{key}" {problem}.', file=ADAPTER_CONFIG, key=key)

    for key in (key for key in _REQUIRED if config.get(key) is None):
        error(key, "is missing, and the engines need it")
    for key, pattern, kinds, what in (
        ("r", "rank_pattern", (int,), "a positive whole number"),
        ("lora_alpha", "alpha_pattern", (int, float), "a number"),
    ):
        if not isinstance(by_module := config.get(pattern) or {}, dict):
            error(pattern, "must map module names to numbers")
            continue
        values = {key: config.get(key)} | {f"{pattern}.{name}": value for name, value in by_module.items()}
        for name, value in values.items():
            if value is not None and (type(value) not in kinds or (key == "r" and value < 1)):
                error(name, f"must be {what}, and is {value!r}")
    return not result.findings


def _tensors(contents: Contents, result: CheckResult) -> dict[str, torch.Tensor]:
    """Return the stored tensors on the meta device, or nothing if they cannot be read."""
    file = files.weights_file(contents.files)
    if file is None:
        result.error(Code.MISSING_WEIGHTS, f"The adapter has no {ADAPTER_WEIGHTS[0]}.", file=ADAPTER_WEIGHTS[0])
        return {}
    if damage := contents.damage.get(file):
        result.error(damage.code, f"{file} {damage}.", file=file)
        return {}
    if file in contents.shards:
        tensors = {name: torch.empty(header.shape, device="meta") for name, header in contents.shards[file].items()}
    elif not (contents.folder / file).is_file():
        result.gap(f"{file} has no header to read, so its tensors were not checked. Download it first.")
        return {}
    else:
        try:
            tensors = {
                n: t.to("meta") for n, t in torch.load(contents.folder / file, "meta", weights_only=True).items()
            }
        except Exception as error:  # an unpickler can raise anything
            stop_if_exhausted(error)
            result.error(Code.DAMAGED_FILE, f"{file} cannot be loaded: {first_line(error)}", file=file)
            return {}
    if not tensors:
        result.error(Code.MISSING_WEIGHTS, f"{file} holds no tensors. Save the adapter again.", file=file)
    return tensors


def _against_base(
    contents: Contents, tensors: dict[str, torch.Tensor], base: Path, trust_remote_code: bool, result: CheckResult
) -> None:
    injected.refuse_experts(tensors)  # peft may find no place for them in fused experts, which is no fault of the files
    injected.import_peft()
    file = files.weights_file(contents.files)
    try:
        model = injected.base_on_meta(base, trust_remote_code)
    except Exception as error:
        stop_if_exhausted(error)
        raise UnsupportedAdapter(f"transformers cannot build its base from {CONFIG}: {first_line(error)}") from error
    try:
        layers = Injected(model, injected.peft_config(contents.folder))
    except UnsupportedAdapter:
        raise
    except Exception as error:
        stop_if_exhausted(error)
        problem = f"peft cannot apply this config to {type(model).__name__}: {first_line(error)}"
        result.error(Code.INVALID_ADAPTER, problem, file=ADAPTER_CONFIG)
        return
    try:
        _report(layers.place(tensors), file, result)
    except KeyError as error:
        name = shown(str(error.args[0]))
        result.error(Code.MISSING_TENSOR, f'"modules_to_save" calls for {name}, which is not stored.', file=file)


def _report(placed: Placed, file: str | None, result: CheckResult) -> None:
    def listed(names: list[str]) -> str:
        return shown(names[0]) + (f" and {wording.count(len(names) - 1, 'more tensor')}" if names[1:] else "")

    def module(name: str) -> str:
        return name.partition(".lora_")[0]

    for name, (stored, wanted) in [*placed.misshapen.items()][:1]:
        result.error(
            Code.MISSHAPEN_TENSOR,
            f"{shown(name)} is {stored}, where the base model and {ADAPTER_CONFIG} give {wanted}.",
            f"So are {len(placed.misshapen) - 1} more tensors." if len(placed.misshapen) > 1 else "",
            'Check "r" and "rank_pattern", and that this is the base model that the adapter was trained on.',
            file=file,
            location=shown(name),
        )
    if names := placed.unexpected:
        result.error(
            Code.UNEXPECTED_TENSOR,
            f"peft has no place for {listed(names)} in this base model, and loads the adapter without.",
            'Check "target_modules", and the prefix of the names.',
            file=file,
            location=shown(names[0]),
        )
    stored_modules = {*map(module, [*placed.own, *placed.misshapen])}
    if names := [name for name in placed.missing if module(name) in stored_modules]:
        problem = f"The file lacks {listed(names)}, and has the other matrix of the pair."
        result.error(Code.MISSING_TENSOR, problem, file=file, location=shown(names[0]))
    if names := [name for name in placed.missing if module(name) not in stored_modules]:
        problem = f'"target_modules" calls for {listed(names)}, which the file lacks. Those modules stay unchanged.'
        result.warning(Code.MISSING_TENSOR, problem, file=file, location=shown(names[0]))
