"""Write a LoRA adapter with seeded weights for any model."""

from __future__ import annotations

import inspect
import math
import re
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

from difftest.checkpoint.architecture import first_line, silenced
from difftest.checkpoint.lora import files
from difftest.checkpoint.lora.injected import NAME, PREFIX, Injected, base_on_meta, import_peft
from difftest.checkpoint.tiny.weights import seeded
from difftest.errors import BadUsage, CouldNotTest, DifftestError, stop_if_exhausted
from difftest.folder_kinds import ADAPTER_WEIGHTS

_DEFAULTS = {"r": 8, "lora_alpha": 16, "task_type": "CAUSAL_LM"}
_STRENGTH = 0.25
"""The size of a module's update relative to its input: far above rounding, and small enough to keep a model sane."""


def build(base: Path, keys: dict[str, Any], seed: int, out: Path, trust_remote_code: bool = False) -> None:
    """Write an adapter for the checkpoint `base`, with seeded weights. `keys` are those of peft's `LoraConfig`."""
    peft = import_peft()
    if unknown := [key for key in keys if key not in inspect.signature(peft.LoraConfig).parameters]:
        raise BadUsage(f'lora.tiny: peft\'s LoraConfig has no key "{unknown[0]}".')
    if reason := files.unsupported(keys):
        raise CouldNotTest(f"difftest cannot judge the tiny adapter. {reason}")
    model = base_on_meta(base, trust_remote_code)
    try:
        with silenced():
            config = peft.LoraConfig(**(_DEFAULTS | ({} if "target_modules" in keys else _targets(model)) | keys))
        injected = Injected(model, config)
    except DifftestError:
        raise
    except Exception as error:
        stop_if_exhausted(error)
        raise BadUsage(f"lora.tiny: peft cannot build this adapter: {first_line(error)}") from error
    tensors = {}
    for name, empty in peft.get_peft_model_state_dict(injected.peft_model, save_embedding_layers=False).items():
        tensors[name] = seeded(f"{seed}.{name}", tuple(empty.shape))
        if found := re.fullmatch(r"(.*)\.lora_(embedding_)?B(\.weight)?", name.removeprefix(PREFIX)):
            scale = injected.layers[found[1]].scaling[NAME]
            # An embedding's A has a column for each token, so its update shrinks as the vocabulary grows.
            width = math.sqrt(injected.layers[found[1]].in_features / len(empty)) if found[2] else 1
            tensors[name] *= _STRENGTH * width / (scale or 1)
    out.mkdir(parents=True, exist_ok=True)
    save_file(tensors, out / ADAPTER_WEIGHTS[0], metadata={"format": "pt"})
    saved = injected.peft_model.peft_config[NAME]  # peft has spelt out "all-linear" in this one
    saved.base_model_name_or_path = str(base)
    saved.save_pretrained(str(out))


def _targets(model: Any) -> dict[str, Any]:
    """Return the keys that target every linear layer of the text model's blocks, or only its attention if an MoE."""
    decoder = model.get_decoder()
    prefix = next((name for name, module in model.named_modules() if module is decoder), "")
    has_experts = any("expert" in name for name, _ in decoder.named_modules())
    names = {
        leaf
        for name, parent in decoder.named_modules()
        if re.search(r"\.\d+(\.|$)", name) and (not has_experts or "attention" in type(parent).__name__.lower())
        for leaf, child in parent.named_children()
        if isinstance(child, torch.nn.Linear) or type(child).__name__ == "Conv1D"
    }
    outside = [name for name, _ in model.named_modules() if name.rpartition(".")[2] in names]
    has_tower = prefix and any(not name.startswith(f"{prefix}.") for name in outside)
    return {"target_modules": sorted(names)} | (
        {"exclude_modules": rf"(?!{re.escape(prefix)}\.).*"} if has_tower else {}
    )
