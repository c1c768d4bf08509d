"""Build a small checkpoint with a real one's layout: its kinds of layer, head sizes, names and config quirks."""

from __future__ import annotations

import re
import shutil
from collections.abc import Hashable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file

from difftest.checkpoint.architecture import first_line, silenced
from difftest.checkpoint.check import wording
from difftest.checkpoint.contents import Contents
from difftest.checkpoint.folder import CONFIG, SINGLE, side_files, write_json
from difftest.checkpoint.keys import Config, leaves
from difftest.checkpoint.layers import DRAFT, TOWER, keep_layers, layer_count, numbered, text_layers, text_section
from difftest.checkpoint.patterns import filled, numbers, pattern
from difftest.checkpoint.schemes import is_quantised, method_of, quantization_config
from difftest.checkpoint.tiny.depth import TOWER_DEPTH, depth_key, kinds, one_of_each, recurs_regularly
from difftest.checkpoint.tiny.original import Original
from difftest.checkpoint.tiny.scaled import scaled_config
from difftest.checkpoint.tiny.sizes import SizeSolver
from difftest.checkpoint.tiny.weights import seeded
from difftest.errors import CouldNotTest, stop_if_exhausted

_DTYPES = {"F64": torch.float64, "F32": torch.float32, "BF16": torch.bfloat16, "F16": torch.float16}
_INTEGER_DTYPES = {"I64": torch.int64, "I32": torch.int32, "I8": torch.int8, "U8": torch.uint8, "BOOL": torch.bool}
_PERIODIC = re.compile(r"period|interval|freq$|pattern$|_step$|every")
_MAX_VALUES = 2_000_000_000


@dataclass
class _Plan:
    config: Config
    names: dict[str, str]
    """Each kept weight's new name."""
    shapes: dict[str, tuple[int, ...]]
    notes: list[str]


def write(contents: Contents, out: Path) -> list[str]:
    if not contents.config:
        raise CouldNotTest(f"{CONFIG} {contents.json_problem(CONFIG) or 'is missing or empty'}.")
    if not contents.tensors or set(contents.index.values()) - {name for name, held in contents.shards.items() if held}:
        raise CouldNotTest(
            "`difftest tiny` needs the header of every safetensors file. Run `difftest check` for details."
        )
    with silenced():
        original = Original(contents)
        try:
            plan = _plan(original)
        except (TypeError, ValueError, AttributeError, IndexError, KeyError, ZeroDivisionError) as error:
            raise CouldNotTest(f"difftest cannot shrink this {CONFIG}: {first_line(error)}") from error
    if (size := sum(torch.Size(shape).numel() for shape in plan.shapes.values())) > _MAX_VALUES:
        raise CouldNotTest(f"difftest cannot shrink this {CONFIG}: the result would still hold {size:,} values.")
    try:
        _save(original, plan, out)
    except (OSError, SafetensorError) as error:
        raise CouldNotTest(f"Cannot write to {out}: {error}") from error
    return [*_losses(original), *plan.notes]


def _plan(original: Original) -> _Plan:
    config, layers = original.config, text_layers(original.weights)
    count = layer_count(config) or layer_count(original.defaults) or max(layers.values(), default=0) + 1
    kept = _layers_to_keep(original, count)
    cut = keep_layers(config, kept, count) if len(kept) < count or layer_count(config) else config
    small, notes = scaled_config(cut, original.defaults), []
    try:
        shapes = original.model_for(small)
    except Exception as error:  # a constraint between sizes that only this family has
        stop_if_exhausted(error)
        notes.append(
            f"The widths could not be made smaller, since transformers then refuses the config: {first_line(error)}"
        )
        small, shapes = cut, original.model_for(cut)
    names = _kept_names(original, kept, small)
    sizes = SizeSolver(original.with_fixes(config), original.with_fixes(small))
    planned = {}
    for name, new in list(names.items()):
        if (shape := original.new_shape(name, new, shapes, sizes)) is None:
            del names[name]
            notes.append(f"{pattern(name)} is left out, since its packed shape does not determine its size.")
        else:
            planned[name] = shape
    if original.meta is None:
        notes.append("transformers cannot build this architecture, so shapes were worked out from the config's values.")
    if sizes.guessed:
        notes.append(f"The config does not determine these shapes, so check them: {wording.tensors(sizes.guessed)}.")
    if kept != list(range(len(kept))):
        notes.append(f"Layers {', '.join(map(str, kept))} are renumbered from 0.")
    return _Plan(small, names, planned, list(dict.fromkeys(notes)))


def _layers_to_keep(original: Original, count: int) -> list[int]:
    facts: dict[str, Hashable] = {name: stored.shape for name, stored in original.weights.items()}
    stated, resolved = text_section(original.config), text_section(original.defaults)
    signatures = kinds(resolved | stated, count, facts)
    firsts = one_of_each(signatures)
    periodic = any(_PERIODIC.search(key) and type(value) is int and value > 1 for key, value in leaves(stated))
    # A layer can be renumbered only if the config states its kind. If its index decides the kind, keep a prefix.
    implicit = len(one_of_each(kinds(resolved | stated, count, {}), 1)) > len(one_of_each(kinds(stated, count, {}), 1))
    spelled = len(one_of_each(kinds(stated, count, {}))) == len(firsts) or any("first_k" in key for key in stated)
    movable = spelled and not (periodic or implicit or recurs_regularly(signatures))
    return firsts if movable else list(range(firsts[-1] + 1))


def _kept_names(original: Original, kept: list[int], small: Config) -> dict[str, str]:
    layers, experts = text_layers(original.weights), _expert_count(original.config, small)
    towers = _tower_stacks(original, small)
    names = {}
    for name in original.weights:
        found, place = numbers(name), numbered(name)
        if name in layers and layers[name] in kept:
            found[0] = kept.index(layers[name])
        elif name in layers or DRAFT.search(name) or (place and place[1] >= towers.get(place[0], place[1] + 1)):
            continue
        if (expert := re.search(r"experts?\.(\d+)\.", name)) and experts and int(expert[1]) >= experts:
            continue
        names[name] = filled(pattern(name), found)
    return names


def _expert_count(config: Config, small: Config) -> int | None:
    before = dict(leaves(config))
    counts = (n for key, n in leaves(small) if re.search("experts$|expert_num$", key) and n != before.get(key))
    return next((count for count in counts if type(count) is int), None)


def _tower_stacks(original: Original, small: Config) -> dict[str, int]:
    """Return the new length of each module list in a tower: its blocks, and modules attached to selected blocks."""
    lengths: dict[str, int] = {}
    for name in original.weights:
        if (place := numbered(name)) and TOWER.search(place[0]):
            lengths[place[0]] = max(lengths.get(place[0], 0), place[1] + 1)
    shortened = {}
    for key, section in original.config.items():
        if isinstance(section, dict) and TOWER.search(key) and (depth := depth_key(section)):
            shortened[section[depth]] = min(section[depth], TOWER_DEPTH)
            lists = {name: value for name, value in section.items() if isinstance(value, list)}
            shortened |= {len(old): len(small[key][name]) for name, old in lists.items() if "deepstack" in name}
    return {
        stack: shortened[n]
        for stack, n in lengths.items()
        if n in shortened and re.search("(layer|block|list)s?$", stack)
    }


def _save(original: Original, plan: _Plan, out: Path) -> None:
    contents, tensors = original.contents, {}
    for name, new in plan.names.items():
        header = original.weights[name].parts.get(name)
        if header and header.dtype in _INTEGER_DTYPES and not original.is_quantised(name):
            tensors[new] = torch.zeros(plan.shapes[name], dtype=_INTEGER_DTYPES[header.dtype])
        else:
            dtype = _DTYPES.get(header.dtype if header else "", _DTYPES[original.usual_dtype])
            tensors[new] = seeded(new, plan.shapes[name]).to(dtype)
    for name, source in original.tied_copies().items():
        tensors[name] = tensors[source].clone()
    out.mkdir(parents=True, exist_ok=True)
    copied = [name for name in side_files(contents.files) if "quant" not in name or not name.endswith(".json")]
    try:
        for name in copied:
            (out / name).parent.mkdir(exist_ok=True)
            shutil.copyfile(contents.folder / name, out / name)
        write_json(out / CONFIG, plan.config)
        save_file(tensors, out / SINGLE, metadata={"format": "pt"})
    except BaseException:
        _remove(out, [*copied, CONFIG, SINGLE])  # partial output would block a retry
        raise


def _remove(out: Path, names: list[str]) -> None:
    for path in (out / name for name in names):
        with suppress(OSError):
            path.unlink(missing_ok=True)
            if path.parent != out:
                path.parent.rmdir()


def _losses(original: Original) -> list[str]:
    contents, losses = original.contents, []
    described = quantization_config(contents.config)
    if described or any(map(is_quantised, contents.tensors.values())):
        method = f" ({method_of(described[1])})" if described else ""
        losses.append(f"The quantisation{method} is not kept: every weight is a plain float.")
    layers, count = text_layers(contents.tensors), layer_count(contents.config)
    if any(DRAFT.search(name) for name in contents.tensors) or (count and max(layers.values(), default=0) >= count):
        losses.append("The layers beyond the last that the config counts, such as a draft head, are not kept.")
    losses += [
        f"`{key}` disagrees with the original's tensors, a fault that is not kept." for key in original.fixed_keys
    ]
    if len(contents.shards) > 1:
        losses.append(f"The {len(contents.shards)} shards are merged into one file.")
    return losses
