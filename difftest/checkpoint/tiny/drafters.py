"""Build a drafter for a tiny checkpoint, in the layout in which such drafters are published."""

from __future__ import annotations

import shutil
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from difftest.checkpoint.files import headers, read_config
from difftest.checkpoint.folder import CONFIG, SINGLE, listing, side_files, write_json
from difftest.checkpoint.keys import Config
from difftest.checkpoint.layers import DRAFT_COUNT, layer_count, text_layers, text_section, text_stack
from difftest.checkpoint.tiny.weights import seeded
from difftest.errors import CouldNotTest

Tensors = dict[str, torch.Tensor]

_NOISE = 0.05
"""How far a draft model's weights are from the model's. It then guesses some tokens and misses others."""
_AFTER_LAST_LAYER, _UNDER_MTP = ("deepseek_v3", "glm4_moe"), ("qwen3_next",)
"""The model types whose prediction layer is numbered after the last layer, and those that keep it under ``mtp``."""


def build(method: str, checkpoint: str, engine: str, out: str) -> None:
    """Write the drafter to `out`, unless it is there. For ``mtp`` that is the checkpoint with a prediction layer."""
    source, folder = Path(checkpoint), Path(out)
    if (folder / SINGLE).exists():
        return
    config = read_config(source)
    if method in ("eagle", "eagle3"):
        config, tensors = _eagle(text_section(config), third=method == "eagle3")
        if (method, engine) == ("eagle", "vllm"):
            config["architectures"] = ["LlamaForCausalLM"]  # it derives the head's class, and refuses SGLang's name
    elif not (tensors := _tensors(source)):
        raise CouldNotTest(f"difftest builds a drafter only from safetensors weights, and {source} has none.")
    elif method == "draft":
        tensors = {name: _noisy(name, tensor) for name, tensor in tensors.items()}
    else:
        tensors |= _prediction_layer(config, tensors)
        config |= dict.fromkeys(("num_nextn_predict_layers", *filter(DRAFT_COUNT.search, config)), 1)
    folder.mkdir(parents=True, exist_ok=True)
    for name in side_files(listing(source)):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(source / name, folder / name)
    write_json(folder / CONFIG, config)
    save_file({name: tensor.clone() for name, tensor in tensors.items()}, folder / SINGLE, metadata={"format": "pt"})


def _tensors(folder: Path) -> Tensors:
    files = sorted({header.file for header in headers(folder).values()})
    return {name: tensor for file in files for name, tensor in load_file(folder / file).items()}


def _noisy(name: str, tensor: torch.Tensor) -> torch.Tensor:
    if not tensor.is_floating_point() or tensor.itemsize == 1 or tensor.ndim != 2 or not name.endswith(".weight"):
        return tensor
    return tensor + _NOISE * seeded(f"draft.{name}", tuple(tensor.shape)).to(tensor.dtype)


def _seeded(shapes: dict[str, tuple[int, ...]]) -> Tensors:
    return {name: seeded(name, shape) for name, shape in shapes.items()}


def _eagle(target: Config, *, third: bool) -> tuple[Config, Tensors]:
    """Return a one-layer Llama head with the widths of `target`."""
    width, vocabulary = target.get("hidden_size") or target.get("n_embd"), target.get("vocab_size")
    heads, layers = target.get("num_attention_heads") or target.get("n_head"), layer_count(target)
    if not (width and vocabulary and heads and layers):
        raise CouldNotTest('difftest cannot size an EAGLE head from this config. Name one under "speculative".')
    groups, size = target.get("num_key_value_heads") or heads, target.get("head_dim") or width // heads
    config = {
        "architectures": ["LlamaForCausalLMEagle3" if third else "LlamaForCausalLMEagle"],
        "model_type": "llama",
        "num_hidden_layers": 1,
        "hidden_size": width,
        "intermediate_size": 2 * width,
        "num_attention_heads": heads,
        "num_key_value_heads": groups,
        "head_dim": size,
        "vocab_size": vocabulary,
        "max_position_embeddings": target.get("max_position_embeddings") or target.get("n_positions") or 2048,
        "tie_word_embeddings": False,
    }
    given = 2 * width if third else width
    layer = {
        "self_attn.q_proj.weight": (heads * size, given),
        "self_attn.k_proj.weight": (groups * size, given),
        "self_attn.v_proj.weight": (groups * size, given),
        "self_attn.o_proj.weight": (width, heads * size),
        "mlp.gate_proj.weight": (2 * width, width),
        "mlp.up_proj.weight": (2 * width, width),
        "mlp.down_proj.weight": (width, 2 * width),
        "post_attention_layernorm.weight": (width,),
    }
    if not third:
        shapes = {f"layers.0.{name}": shape for name, shape in layer.items()} | {"fc.weight": (width, 2 * width)}
        # SGLang's head has this bias and vLLM's has none, so only zeros are right for both.
        return config, _seeded(shapes) | {"fc.bias": torch.zeros(width)}
    taken, drafted = sorted({0, layers // 2, layers - 1}), vocabulary // 2
    # vLLM counts a layer's input, and SGLang the output of the layer before it.
    config["eagle_aux_hidden_state_layer_ids"] = taken
    config["eagle_config"] = {"eagle_aux_hidden_state_layer_ids": [number - 1 for number in taken]}
    config["draft_vocab_size"] = drafted
    layer |= {"input_layernorm.weight": (width,), "hidden_norm.weight": (width,)}
    shapes = {f"midlayer.{name}": shape for name, shape in layer.items()}
    shapes |= {"fc.weight": (width, len(taken) * width), "norm.weight": (width,), "lm_head.weight": (drafted, width)}
    # Draft token i is token 2i of the model. The file holds the difference.
    return config, _seeded(shapes) | {"d2t": torch.arange(drafted), "t2d": torch.arange(vocabulary) % 2 == 0}


def _prediction_layer(config: Config, tensors: Tensors) -> Tensors:
    """Return a multi-token prediction layer, whose block is a copy of the model's last attention layer."""
    kind, width = config.get("model_type"), config.get("hidden_size", 0)
    if kind not in (*_AFTER_LAST_LAYER, *_UNDER_MTP):
        known = ", ".join((*_AFTER_LAST_LAYER, *_UNDER_MTP))
        raise CouldNotTest(
            f'Speculation by "mtp" needs prediction layers, and the checkpoint has none. difftest adds one to {known}.'
        )
    stack, numbers = text_stack(tensors), text_layers(tensors)
    last = max((number for name, number in numbers.items() if ".self_attn." in name), default=None)
    if last is None:
        raise CouldNotTest('Speculation by "mtp" needs a model with a full-attention layer.')
    block = {name.removeprefix(f"{stack}.{last}."): tensors[name] for name in numbers if numbers[name] == last}
    if kind in _UNDER_MTP:
        prefix, joined, norms = "mtp", "fc", ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm")
        block = {f"layers.0.{name}": tensor for name, tensor in block.items()}
    else:
        prefix, joined, norms = f"{stack}.{layer_count(config)}", "eh_proj", ("enorm", "hnorm", "shared_head.norm")
        embeddings = tensors["model.embed_tokens.weight"]
        block |= {"embed_tokens.weight": embeddings}
        block |= {"shared_head.head.weight": tensors.get("lm_head.weight", embeddings)}
    block |= _seeded({f"{joined}.weight": (width, 2 * width)} | {f"{norm}.weight": (width,) for norm in norms})
    return {f"{prefix}.{name}": tensor for name, tensor in block.items()}
