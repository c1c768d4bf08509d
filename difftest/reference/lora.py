"""The reference's jobs for LoRA adapters, and what the plan says about each."""

from __future__ import annotations

import dataclasses
import math
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

from difftest.checkpoint.check.lora import check_adapter
from difftest.checkpoint.contents import read_contents
from difftest.checkpoint.lora import truncate
from difftest.checkpoint.lora.injected import NAME, Injected, import_peft
from difftest.checkpoint.tiny import lora as tiny
from difftest.errors import CouldNotTest
from difftest.reference.model import ReferenceModel
from difftest.trace.lora import AdaptedModule, LoraAdapter, Role, factor_keys
from difftest.trace.plan import Plan, within


def build(base: str, keys: dict[str, Any], seed: int, out: str, trust_remote_code: bool) -> None:
    tiny.build(Path(base), keys, seed, Path(out), trust_remote_code)


def first_layers(folder: str, layers: int, out: str) -> str:
    return str(truncate.first_layers(Path(folder), layers, Path(out)))


def check(folder: str, base: str, trust_remote_code: bool) -> dict[str, Any]:
    return dataclasses.asdict(check_adapter(read_contents(folder), Path(base), trust_remote_code))


def describe(reference: ReferenceModel, plan: Plan, folder: Path) -> list[LoraAdapter]:
    """Return the request's adapters with their modules, and write each one's matrices to `folder`."""
    if plan.reference is None:
        raise CouldNotTest(f"An adapter is compared with peft on transformers. {plan.no_reference}")
    loaded = reference.adapters.attach(reference.model("float32"))
    return [
        _described(adapter, loaded[adapter.name], plan, folder / f"lora-{index}.safetensors")
        for index, adapter in enumerate(reference.request.adapters)
    ]


def _described(adapter: LoraAdapter, injected: Injected, plan: Plan, file: Path) -> LoraAdapter:
    config, modules, factors = injected.peft_model.peft_config[NAME], [], dict[str, torch.Tensor]()
    plain = config.lora_alpha / config.r

    def module(name: str, role: Role, **fields: Any) -> AdaptedModule:
        tensors = [tensor for tensor, parameters in plan.parameters.items() if within(parameters[0], name)]
        tower = bool(tensors) and tensors[0] in plan.tower_tensors
        return AdaptedModule(name=name, role=role, tensors=tensors, tower=tower, **fields)

    for name, layer in injected.layers.items():
        a, b = _matrices(layer)
        if not (a.isfinite().all() and b.isfinite().all()):
            raise CouldNotTest(f'Adapter "{adapter.name}" holds NaN or infinity at {name}. Check its training run.')
        if (scale := layer.scaling[NAME]) and a.any() and b.any():
            changed = {
                "use_rslora": config.use_rslora,
                "alpha_pattern": layer.lora_alpha[NAME] != config.lora_alpha,
                "rank_pattern": layer.r[NAME] != config.r,
            }
            keys = [key for key, applies in changed.items() if applies and not math.isclose(scale, plain)]
            role: Role = "head" if name == plan.head else "embedding" if name == plan.embedding else "linear"
            modules.append(module(name, role, scale=scale, scaled_by=keys))
            factors |= dict(zip(factor_keys(name), (a.clone(), b * scale), strict=True))
    for name, wrapper in injected.copies.items():
        pairs = zip(wrapper.modules_to_save[NAME].parameters(), wrapper.original_module.parameters(), strict=True)
        if not all(torch.equal(saved, original) for saved, original in pairs):
            modules.append(module(name, "copy"))
    if not modules:
        raise CouldNotTest(
            f'Adapter "{adapter.name}" changes nothing, so no engine could be seen to apply it: each of its updates is '
            "zero, as before training. Give a trained adapter, or a seeded one: lora: {tiny: {}}"
        )
    save_file(factors, file)
    return dataclasses.replace(
        adapter,
        rank=max([config.r, *(layer.r[NAME] for layer in injected.layers.values())]),
        scale=plain,
        modules=modules,
        factors=str(file),
        loaded_by=f"peft {import_peft().__version__}",
    )


def _matrices(layer: Any) -> list[torch.Tensor]:
    """Return A [rank, inputs] and B [outputs, rank]."""
    if NAME in layer.lora_embedding_A:
        found = layer.lora_embedding_A[NAME], layer.lora_embedding_B[NAME]
    else:
        found = layer.lora_A[NAME].weight, layer.lora_B[NAME].weight
    return [matrix.detach().cpu().contiguous() for matrix in found]
