"""Check that the engines will read the same safetensors files as transformers."""

from __future__ import annotations

import filecmp

from difftest.checkpoint.check import wording
from difftest.checkpoint.check.context import Context
from difftest.checkpoint.check.result import CheckResult
from difftest.checkpoint.contents import Contents
from difftest.checkpoint.folder import INDEX, SINGLE, engine_shard_names
from difftest.findings import Code


def check_competing(context: Context, result: CheckResult) -> None:
    contents = context.contents
    if not contents.others:
        return
    read = engine_shard_names(contents.files, contents.index)
    why = f"the files that {INDEX} names" if contents.index else "every safetensors file, as there is no index"
    sides = f"transformers reads {SINGLE}. vLLM and SGLang read {why}: {wording.some(read)}."
    result.checked += len(contents.others)
    rivals = [file for file, tensors in contents.others.items() if tensors.keys() & contents.tensors.keys()]
    rivals = [file for file in rivals if not _is_copy(contents, file)]
    if rivals:
        twice = {name for file in rivals for name in contents.others[file]} & contents.tensors.keys()
        result.error(
            Code.COMPETING_WEIGHTS,
            sides,
            f"With {wording.some(rivals)}, the folder has {wording.count(len(twice), 'tensor')} twice, "
            "so an engine may serve other weights than transformers.",
            f"Move the files that are out of date to another folder{', with their index' if contents.index else ''}.",
            file=rivals[0],
        )
    elif contents.damaged_others:
        file, damage = next(iter(contents.damaged_others.items()))
        advice = f"{file} {damage}, so the engines will fail to load. Move it to another folder."
        result.error(Code.COMPETING_WEIGHTS, sides, advice, file=file)
    else:
        others = list(contents.others)
        advice = f"If the model does not need {wording.some(others)}, move it out. An engine may fail on its tensors."
        result.warning(Code.COMPETING_WEIGHTS, sides, advice, file=others[0])


def _is_copy(contents: Contents, file: str) -> bool:
    ours, other = contents.folder / SINGLE, contents.folder / file
    return ours.is_file() and other.is_file() and filecmp.cmp(ours, other, shallow=False)
