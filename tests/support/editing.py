"""Helpers that damage a checkpoint and inspect the findings of `check`."""

import json
import re
from contextlib import contextmanager

import torch
import transformers
from safetensors.torch import load_file, save_file

from difftest.checkpoint.architecture import model_class
from difftest.checkpoint.check import check
from difftest.reference.offload.loader import reading


@contextmanager
def edited(folder, file="config.json"):
    content = json.loads((folder / file).read_text())
    yield content
    (folder / file).write_text(json.dumps(content))


@contextmanager
def tensors_of(folder):
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    yield tensors
    save_file({name: t.contiguous() for name, t in tensors.items()}, folder / "model.safetensors", {"format": "pt"})


def drop(folder, pattern):
    with tensors_of(folder) as tensors:
        for name in [name for name in tensors if re.search(pattern, name)]:
            del tensors[name]


def rename(folder, pattern, replacement):
    with tensors_of(folder) as tensors:
        renamed = {re.sub(pattern, replacement, name): tensors.pop(name) for name in list(tensors)}
        tensors.update(renamed)


def shard(folder, file_of):
    """Split the weights, with an index. ``file_of`` gives each name's shard number."""
    tensors = load_file(folder / "model.safetensors")
    index = {name: f"model-{file_of(name):05}.safetensors" for name in tensors}
    for file in set(index.values()):
        save_file({name: tensors[name] for name in index if index[name] == file}, folder / file, {"format": "pt"})
    (folder / "model.safetensors").unlink()
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": index}))


def only_finding(folder, **options):
    (finding,) = check(str(folder), **options).findings
    return finding


def assert_clean(folder, **options):
    result = check(str(folder), **options)
    assert (result.findings, result.gaps) == ([], [])
    assert result.checked


def apply_fix(folder, message):
    """Apply the fix that a finding's message gives, using only the message's text."""
    if fix := re.search(r"Fix: (?:add|set) `(\w+): ([^`]+)`(?: under `([\w.]+)`)? in (\S+json)", message):
        with edited(folder, fix[4]) as section:
            for key in fix[3].split(".") if fix[3] else ():
                section = section[key]
            section[fix[1]] = json.loads(fix[2])
    elif fix := re.search(r"Fix: rename `(\S+)` to `(\S+)` at the start", message):
        numbers = iter(range(1, 9))
        rename(
            folder,
            "^" + re.escape(fix[1]).replace(r"\*", r"(\d+)"),
            re.sub(r"\*", lambda _: rf"\g<{next(numbers)}>", fix[2]),
        )
    else:
        rename(folder, "^" + re.escape(re.search(r"Fix: remove `(\S+)` from the start", message)[1]), "")


def load(folder):
    config = transformers.AutoConfig.from_pretrained(folder)
    with reading(folder, None, 0):
        model, report = model_class(config).from_pretrained(folder, output_loading_info=True, dtype=torch.float32)
    assert not report["missing_keys"]
    assert not report["unexpected_keys"]
    return model


@torch.no_grad()
def logits(folder):
    return load(folder)(input_ids=torch.arange(20, 60)[None]).logits
