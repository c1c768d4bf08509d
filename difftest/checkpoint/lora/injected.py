"""Have peft build an adapter's layers for a model, without changing that model."""

from __future__ import annotations

import copy
import re
from collections import OrderedDict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
import transformers

from difftest.checkpoint.architecture import on_meta, silenced
from difftest.errors import CouldNotTest, MissingExtra

NAME = "default"
"""peft's name for the only adapter of a model."""
PREFIX = "base_model.model."
_ROUTED_EXPERTS = re.compile(r"(^|\.)(local_|routed_)?experts(\.|$)")


def import_peft() -> Any:
    try:
        import peft
    except ImportError as error:
        own = 'A setup with "version" or "packages" needs it in "packages".'
        raise MissingExtra.of(f"LoRA adapters need peft ({error}). {own}", "peft>=0.18") from None
    return peft


class UnsupportedAdapter(CouldNotTest):
    """peft would build something for this adapter that difftest cannot judge."""

    @classmethod
    def adapting(cls, what: str, name: str) -> UnsupportedAdapter:
        return cls(
            f"It adapts {what} ({name}). difftest compares plain LoRA on linear layers and embeddings only. "
            "Merge the adapter with peft's merge_and_unload, and test the result."
        )


def refuse_experts(names: Iterable[str]) -> None:
    """Raise `UnsupportedAdapter` if one of these modules or tensors belongs to the routed experts."""
    for name in filter(_ROUTED_EXPERTS.search, names):
        raise UnsupportedAdapter.adapting("experts", shown(name))


@dataclass
class Placed:
    """An adapter's tensors, sorted by what peft does with them. The keys are peft's names for its parameters."""

    own: dict[str, torch.Tensor] = field(default_factory=dict)
    base: dict[str, torch.Tensor] = field(default_factory=dict)
    """Copies of the base model's weights, which peft saves beside an adapter for the embeddings or the head."""
    unexpected: list[str] = field(default_factory=list)
    missing: list[str] = field(default_factory=list)
    misshapen: dict[str, tuple[list[int], list[int]]] = field(default_factory=dict)
    """Name -> the stored shape and the parameter's."""


class Injected:
    """One adapter's layers. They are built in a copy of the model's module tree, which shares its weights."""

    def __init__(self, model: torch.nn.Module, config: Any) -> None:
        peft = import_peft()
        from peft.tuners.lora import Embedding, Linear, LoraLayer
        from peft.utils import ModulesToSaveWrapper

        config = copy.deepcopy(config)
        config.inference_mode, config.init_lora_weights = True, True  # a module without stored tensors changes nothing
        with silenced():
            self.peft_model = peft.PeftModel(_structure_of(model), config, NAME, autocast_adapter_dtype=False).eval()
        modules = dict(self.peft_model.get_base_model().named_modules())
        self.layers = {name: module for name, module in modules.items() if isinstance(module, LoraLayer)}
        """Module -> the layer that adds the adapter's update to its output."""
        self.copies = {name: module for name, module in modules.items() if isinstance(module, ModulesToSaveWrapper)}
        """Module -> the wrapper that runs the adapter's copy of it."""
        for name, layer in self.layers.items():
            # A model's own code may build each routed expert from linear layers, which the engines then fuse.
            refuse_experts([name])
            if not isinstance(layer, Linear | Embedding) or layer.lora_variant:
                raise UnsupportedAdapter.adapting(f"a {type(layer.get_base_layer()).__name__}", name)

    def place(self, tensors: Mapping[str, torch.Tensor]) -> Placed:
        """Find the parameter for each stored tensor, by peft's own renaming. Nothing is loaded."""
        renamed: dict[str, torch.Tensor] = {}
        # peft loads what it has renamed straight away, and would overwrite the base weights that the models share.
        self.peft_model.load_state_dict = lambda state, **options: renamed.update(state)
        try:
            with silenced():
                import_peft().set_peft_model_state_dict(self.peft_model, dict(tensors), NAME)
        finally:
            del self.peft_model.load_state_dict
        parameters, placed = self.peft_model.state_dict(keep_vars=True), Placed()
        for name, tensor in renamed.items():
            if name not in parameters:
                placed.unexpected.append(name)
            elif tensor.shape != parameters[name].shape:
                placed.misshapen[name] = [*tensor.shape], [*parameters[name].shape]
            else:
                (placed.own if _is_own(name) else placed.base)[name] = tensor
        placed.missing = [name for name in parameters if _is_own(name) and name not in renamed]
        return placed

    @torch.no_grad()
    def load(self, placed: Placed) -> None:
        parameters = self.peft_model.state_dict(keep_vars=True)
        for name, tensor in placed.own.items():
            parameters[name].copy_(tensor)


def base_on_meta(folder: Path, trust_remote_code: bool) -> Any:
    with silenced():
        config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=trust_remote_code)
        return on_meta(config, trust_remote_code)


def peft_config(folder: Path) -> Any:
    with silenced():
        return import_peft().LoraConfig.from_pretrained(str(folder))


def stored_tensors(folder: Path) -> dict[str, torch.Tensor]:
    return dict(import_peft().load_peft_weights(str(folder), device="cpu"))


def shown(parameter: str) -> str:
    """Return peft's name for a parameter as its module's name in transformers, followed by the tensor's."""
    parts = parameter.removeprefix(PREFIX).split(".")
    return ".".join(part for part in parts if part not in (NAME, "modules_to_save", "base_layer", "original_module"))


def _is_own(parameter: str) -> bool:
    return NAME in parameter.split(".")


def _structure_of(module: Any) -> Any:
    """Return a copy of a module tree with the same tensors, and without hooks or replaced methods."""
    twin = copy.copy(module)
    for name, value in vars(module).items():
        if isinstance(value, dict | set):
            vars(twin)[name] = OrderedDict() if name.startswith("_forward") else copy.copy(value)
    vars(twin).pop("forward", None)
    twin._modules = {name: None if child is None else _structure_of(child) for name, child in module._modules.items()}
    return twin
